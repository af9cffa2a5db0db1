"""Reports under an uncaught exception's traceback, or at exit if the error was hidden."""

from __future__ import annotations

import atexit
import sys
import threading
from types import TracebackType
from typing import Any

from saferepr._hosts import reporter
from saferepr._saferepr_untraced import untraced

_on = False
_expected: BaseException | None = None
_previous: dict[Any, Any] = {}  # by the module whose `excepthook` was replaced


def switch(on: bool) -> None:
    global _on
    _on = on
    for module, hook in ((sys, _on_exception), (threading, _on_thread_exception)):
        if on and module not in _previous:
            _previous[module], module.excepthook = module.excepthook, hook  # type: ignore[attr-defined]
        # One that somebody has chained to stays, and passes through.
        elif not on and module.excepthook is hook and _expected is None:
            module.excepthook = _previous.pop(module)  # type: ignore[attr-defined]


def expect(error: BaseException) -> None:
    """Report this error if it goes uncaught, even though saferepr is off by then."""
    global _expected
    _expected = error


def _report(error: BaseException | None) -> None:
    if _on or (error is not None and error is _expected):
        untraced(reporter.report, error)


def _on_exception(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    try:
        _previous.get(sys, sys.__excepthook__)(kind, error, traceback)
    finally:
        _report(error)


def _on_thread_exception(arguments: threading.ExceptHookArgs) -> None:
    try:
        _previous.get(threading, threading.__excepthook__)(arguments)
    finally:
        _report(arguments.exc_value)


@atexit.register
def _on_exit() -> None:
    _report(getattr(sys, "last_value", None))
