"""Reports when torch aborts in C++, where no Python hook runs. Linux only."""

from __future__ import annotations

import atexit
import ctypes
import functools
import signal
import sys
from typing import Any

from saferepr._hosts import reporter
from saferepr._saferepr_untraced import untraced

_SECONDS = 30  # for the report and the file together

_Handler = ctypes.CFUNCTYPE(None)
_previous: int | None = None


@functools.cache
def _set_terminate() -> Any:
    try:
        function = ctypes.CDLL("libstdc++.so.6")._ZSt13set_terminatePFvvE
    except (OSError, AttributeError):
        return None
    function.argtypes, function.restype = [ctypes.c_void_p], ctypes.c_void_p
    return function


def _on_terminate() -> None:
    previous = _previous
    switch(False)
    try:
        # A deadline that needs no Python, in case the report blocks while holding the GIL.
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGALRM, libc.abort)
        libc.alarm(_SECONDS)
        untraced(reporter.report, sys.exc_info()[1], sys._getframe().f_back)
    finally:
        if previous:
            _Handler(previous)()


_handler = _Handler(_on_terminate)


def switch(on: bool) -> None:
    global _previous
    if sys.platform != "linux" or on == (_previous is not None) or not _set_terminate():
        return
    if on:
        _previous = _set_terminate()(ctypes.cast(_handler, ctypes.c_void_p))
    else:
        _set_terminate()(_previous)
        _previous = None


# No Python can run in what is left of the process after that.
atexit.register(switch, False)
