"""Keeps pdb, and the debuggers that are built on it, from stepping into saferepr."""

from __future__ import annotations

import bdb
import functools
from collections.abc import Callable
from types import FrameType

from saferepr._patches import Patches
from saferepr._places import PACKAGE
from saferepr._untraced import untraced

_StopHere = Callable[[bdb.Bdb, FrameType], bool]

_patches = Patches()


def start() -> None:
    """It is never undone, since the wrappers around the operators stay too."""
    _patches.wrap(bdb.Bdb, "stop_here", _passing_over_saferepr)


def _passing_over_saferepr(stop_here: _StopHere) -> _StopHere:
    @functools.wraps(stop_here)
    def stop_outside_saferepr(debugger: bdb.Bdb, frame: FrameType) -> bool:
        return stop_here(debugger, frame) and not _is_saferepr_at_work(frame)

    return stop_outside_saferepr


def _is_saferepr_at_work(frame: FrameType) -> bool:
    caller = frame.f_back
    while caller is not None and caller.f_code is not untraced.__code__:
        caller = caller.f_back
    return caller is not None or frame.f_code.co_filename.startswith(PACKAGE)
