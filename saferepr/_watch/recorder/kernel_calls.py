"""Puts marks around a call that has no rule, and in which other calls may be made."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from saferepr._base.state import session
from saferepr._watch.device.interface import Device, Span
from saferepr._watch.recorder.kernel import Kernel
from saferepr._watch.recorder.ledger import Ledger
from saferepr._watch.recorder.like_importlib_bootstrap import with_marks
from saferepr._watch.recorder.open_call import OpenCall


@dataclass(frozen=True, slots=True)
class KernelLaunch:
    """A call without a rule as it arrives, with its live arguments."""

    kernel: Kernel
    device: Device
    arguments: dict[str, object]
    witnessed: list[Span] = field(default_factory=list)


# It may change the keyword arguments. None lets the call pass without marks.
Describe = Callable[[tuple[Any, ...], dict[str, Any]], KernelLaunch | None]


class _Nesting(threading.local):
    depth = 0


def marked_as_kernel(
    describe: Describe,
    function: Callable[..., object],
    applies: Callable[[tuple[Any, ...]], bool] = lambda args: True,
) -> Callable[..., object]:
    return with_marks(
        function,
        lambda args: session.settings.watches and applies(args),
        functools.partial(_begin, describe),
    )


def _begin(describe: Describe, call: OpenCall) -> None:
    if (launch := describe(call.args, call.kwargs)) is None or launch.device.error is not None:
        return
    nesting, ledger = session.part(_Nesting), session.part(Ledger)
    call.leave_nesting = functools.partial(setattr, nesting, "depth", nesting.depth)
    nesting.depth += 1
    # Each depth has a lane of its own, so that no call comes between another's marks.
    if lane := launch.device.lane(ledger.threads_in_calls, nesting.depth):
        noted = ledger.noter.note_kernel(
            launch.kernel, launch.device, launch.arguments, call.caller
        )
        call.lane = lane
        call.marked = ledger.open(noted, lane, launch.witnessed)
