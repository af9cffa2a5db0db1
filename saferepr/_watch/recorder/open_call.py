"""A watched call while it runs. Whatever fails in noting it, the call goes ahead."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from saferepr._base import _torch
from saferepr._base.contain import swallow
from saferepr._base.interrupts import ours
from saferepr._base.private_names import WATCHING
from saferepr._watch.device.interface import Lane
from saferepr._watch.recorder.interface import MarkedCall


@dataclass(slots=True)
class OpenCall:
    """A call in progress. It is filled in step by step, so that it can be ended at any point."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: FrameType | None  # Autograd's threads have none.
    leave_nesting: Callable[[], object] | None = None
    lane: Lane | None = None
    marked: MarkedCall | None = None

    def end(self) -> None:
        """Queue the closing mark. Doing so twice is harmless."""
        try:
            if marked := self.marked:  # The closing mark vouches for the result.
                marked.ended = marked.call.device.prepare_rescue()
        finally:
            self.marked = None
            if self.lane:
                self.lane.leave()
            if self.leave_nesting:
                self.leave_nesting()


# It does all that comes before the launch, and returns the error to raise in its place, if any.
Begin = Callable[[OpenCall], Exception | None]


def failing_open(step: Begin, call: OpenCall) -> Exception | None:
    try:
        with _torch.NoTorchFunction():
            return step(call)
    except RecursionError:  # The program is near Python's limit, where even `ours` has no room.
        return None
    except ours(Exception) as error:
        swallow(error, WATCHING.title)
    return None
