"""Reports under an uncaught exception's traceback, or at exit if the error was hidden."""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Callable
from types import TracebackType

from saferepr._base.hooking.patches import Patches
from saferepr._base.hooking.untraced import untraced
from saferepr._base.state import session
from saferepr._hosts.session import exit_status, reporter

_ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], object]
_ThreadHook = Callable[[threading.ExceptHookArgs], object]

_patches = Patches()


class _ExitHooks:
    def __init__(self) -> None:
        self.are_on = False
        self.expected: BaseException | None = None


def switch(on: bool) -> None:
    hooks = session.part(_ExitHooks)
    hooks.are_on = on
    if on:
        _patches.wrap(sys, "excepthook", _reporting_afterwards)
        _patches.wrap(threading, "excepthook", _reporting_after_thread)
    elif hooks.expected is None:
        _patches.undo()


def expect(error: BaseException) -> None:
    """Report this error if it goes uncaught, even though saferepr is off by then."""
    session.part(_ExitHooks).expected = error


def report(error: BaseException | None) -> None:
    hooks = session.part(_ExitHooks)
    if hooks.are_on or (error is not None and error is hooks.expected):
        untraced(reporter.report, error)


def _reporting_afterwards(previous: _ExceptHook) -> _ExceptHook:
    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            previous(kind, error, trace)
        finally:
            report(error)

    return hook


def _reporting_after_thread(previous: _ThreadHook) -> _ThreadHook:
    def hook(arguments: threading.ExceptHookArgs) -> None:
        try:
            previous(arguments)
        finally:
            report(arguments.exc_value)

    return hook


@atexit.register
def _on_exit() -> None:
    hooks = session.part(_ExitHooks)
    report(getattr(sys, "last_value", hooks.expected if hooks.are_on else None))
    exit_status.settle()
