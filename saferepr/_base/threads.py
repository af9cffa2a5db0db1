"""Looks at the program's threads."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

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
    """The threads of debuggers, and saferepr's own, are marked as pydevd's."""
    return not getattr(thread, "is_pydev_daemon_thread", False)


def _without_collector(look: Callable[[], T]) -> T:
    if not (_COLLECTOR_CAN_DEADLOCK and gc.isenabled()):
        return look()
    try:
        gc.disable()
        return look()
    finally:
        gc.enable()
