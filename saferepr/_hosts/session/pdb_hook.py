"""pdb, and the debuggers that are built on it, step over saferepr and compute on dead tensors."""

from __future__ import annotations

import bdb
import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType, ModuleType

from saferepr._base.contain import contained
from saferepr._base.hooking.imports import after_import
from saferepr._base.hooking.patches import Patches
from saferepr._base.hooking.untraced import untraced
from saferepr._base.places import PACKAGE
from saferepr._base.state import session
from saferepr._base.text import say
from saferepr._inspect.cpu_copies.on_cpu import on_cpu

_StopHere = Callable[[bdb.Bdb, FrameType], bool]

_BUSY_SECONDS = 0.5

_patches = Patches()


def start() -> None:
    """Patch pdb for good, since the wrappers around the operators stay too."""
    _patches.wrap(bdb.Bdb, "stop_here", _passing_over_saferepr)
    after_import("pdb", _wrap_the_prompt)


def _wrap_the_prompt(pdb: ModuleType) -> None:
    for name in ("onecmd", "_getval_except"):  # The second evaluates what `display` shows.
        _patches.wrap(pdb.Pdb, name, _on_copies)


def _on_copies(command: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(command)
    def run(*args: object, **kwargs: object) -> object:
        with ExitStack() as modes:
            with contained("expressions on dead tensors"):
                if session.settings.mode:
                    modes.enter_context(on_cpu(say, _BUSY_SECONDS))
            return command(*args, **kwargs)

    return run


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
