"""Puts marks around a call that has no rule, and in which other calls may be made."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from saferepr._base import _torch
from saferepr._base.contain import swallow
from saferepr._base.hooking.untraced import untraced
from saferepr._base.interrupts import ours
from saferepr._base.places import PACKAGE
from saferepr._base.state import session
from saferepr._watch.device.interface import Device, Span
from saferepr._watch.recorder.interface import WATCHING
from saferepr._watch.recorder.kernel import Kernel
from saferepr._watch.recorder.ledger import Ledger, OpenCall


@dataclass(frozen=True, slots=True)
class KernelLaunch:
    """Such a call as it arrives, with its live arguments."""

    kernel: Kernel
    device: Device
    arguments: dict[str, object]
    witnessed: list[Span] = field(default_factory=list)


# It may change the keyword arguments. None lets the call pass without marks.
Describe = Callable[[tuple[Any, ...], dict[str, Any]], KernelLaunch | None]


class _Nesting(threading.local):
    depth = 0


def with_marks(describe: Describe, function: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(function)
    def marked(*args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        nesting, progress = session.part(_Nesting), untraced(OpenCall)
        depth = nesting.depth
        try:
            try:
                nesting.depth = depth + 1
                if session.settings.watches:
                    caller = sys._getframe().f_back
                    untraced(_begin, describe, progress, args, kwargs, caller, depth + 1)
                return function(*args, **kwargs)
            finally:
                nesting.depth = depth
                untraced(progress.end)
        except Exception as error:
            traceback = error.__traceback__
            while traceback and traceback.tb_frame.f_code.co_filename.startswith(PACKAGE):
                traceback = traceback.tb_next
            error.__traceback__, traceback = traceback, None
            raise

    _torch.hide_from_dynamo(marked)
    return marked


def _begin(
    describe: Describe,
    progress: OpenCall,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    caller: FrameType | None,
    depth: int,
) -> None:
    try:
        with _torch.NoTorchFunction():
            if (launch := describe(args, kwargs)) is None or launch.device.error is not None:
                return
            # Each depth has a lane of its own, so that no call comes between another's marks.
            if lane := launch.device.lane(session.part(Ledger).threads_in_calls, depth):
                progress.lane, ledger = lane, session.part(Ledger)
                call = ledger.noter.note_kernel(
                    launch.kernel, launch.device, launch.arguments, caller
                )
                progress.marked = ledger.open(call, lane, launch.witnessed)
    except ours(Exception) as error:
        swallow(error, WATCHING)
