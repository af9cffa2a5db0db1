"""Looks at the program's threads."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable
from types import FrameType, FunctionType, MethodType
from typing import TypeVar

from saferepr._base.walking import attributes_of, class_attribute

T = TypeVar("T")

_MARK = "is_pydev_daemon_thread"

# These releases may collect while they hold the lock on the list of threads, and freeing a
# `threading.local` wants that lock too.
_COLLECTOR_CAN_DEADLOCK = (3, 11) <= sys.version_info < (3, 11, 12)


def top_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread, by the thread's number."""
    return _without_collector(sys._current_frames)


def errors_being_handled() -> list[BaseException]:
    handled = _without_collector(sys._current_exceptions).values()
    # Before Python 3.12 each is a tuple, as `sys.exc_info` gives.
    errors = [found[1] if isinstance(found, tuple) else found for found in handled]
    return [error for error in errors if error is not None]


def is_the_programs(thread: threading.Thread) -> bool:
    """Whether the thread is neither a debugger's nor saferepr's, which is marked as one."""
    marked = class_attribute(type(thread), _MARK) or attributes_of(thread).get(_MARK)
    return marked is not True


def module_run_by(thread: threading.Thread) -> str:
    """The name of the module that defines the thread's target, or else its `run`."""
    if (target := attributes_of(thread).get("_target")) is None:
        target = class_attribute(type(thread), "run")
    function = target.__func__ if type(target) is MethodType else target
    return str(function.__module__) if type(function) is FunctionType else ""


def _without_collector(look: Callable[[], T]) -> T:
    if not (_COLLECTOR_CAN_DEADLOCK and gc.isenabled()):
        return look()
    try:
        gc.disable()
        return look()
    finally:
        gc.enable()
