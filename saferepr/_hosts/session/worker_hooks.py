"""Reports in a worker of `multiprocessing`, which catches every exception and skips exit hooks."""

from __future__ import annotations

import functools
import multiprocessing
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from saferepr._base.hooking.imports import after_import
from saferepr._base.hooking.patches import Patches
from saferepr._hosts.session import exit_hooks
from saferepr._inspect.diagnosis.target import device_error, guard_error

# A pool sends a task's error to the parent in one of these, and the parent may then kill it.
_CARRIERS = {
    "multiprocessing.pool": "ExceptionWithTraceback",
    "concurrent.futures.process": "_ExceptionWithTraceback",
}
# These modules catch a worker's error, and call this function of `traceback` on it.
_CATCHERS = {"print_exc": "multiprocessing.process", "format_exc": "torch.multiprocessing.spawn"}

_patches = Patches()


def switch(on: bool) -> None:
    if not on:
        _patches.undo()
    elif _is_worker() and not _patches:
        for name, catcher in _CATCHERS.items():
            _patches.wrap(traceback, name, functools.partial(_reporting_when_called_by, catcher))
        for module, carrier in _CARRIERS.items():
            after_import(module, functools.partial(_wrap_carrier, carrier))
        # These are the only exit hooks that a forked worker runs.
        vars(threading)["_register_atexit"](exit_hooks.report, None)


def _is_worker() -> bool:
    is_starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    return is_starting or multiprocessing.parent_process() is not None


def _reporting_when_called_by(
    catcher: str, function: Callable[..., object]
) -> Callable[..., object]:
    @functools.wraps(function)
    def call_and_report(*args: Any, **kwargs: Any) -> object:
        result = function(*args, **kwargs)
        if sys._getframe(1).f_globals.get("__name__") == catcher:
            exit_hooks.report(sys.exc_info()[1])
        return result

    return call_and_report


def _wrap_carrier(name: str, module: object) -> None:
    _patches.wrap(getattr(module, name, None), "__init__", _reporting_first)


def _reporting_first(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def init(carrier: object, error: BaseException, *args: object) -> None:
        initialise(carrier, error, *args)
        if device_error(error) or guard_error(error):
            exit_hooks.report(error)

    return init
