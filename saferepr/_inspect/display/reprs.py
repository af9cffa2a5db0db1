"""Wraps `repr` and `format` of tensors and storages, since containers call them on their items."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from saferepr._base import _torch
from saferepr._base.contain import contained
from saferepr._base.hooking.patches import Patches
from saferepr._base.hooking.tracebacks import drop_own_frames
from saferepr._base.hooking.untraced import untraced
from saferepr._base.interrupts import ours
from saferepr._base.state import Attendants, Onlookers, session
from saferepr._base.threads import is_the_programs
from saferepr._inspect.display.line import NARROW, storage_line, tensor_in_rows, tensor_line
from saferepr._watch.device import devices
from saferepr._watch.device.interface import Health

_METHODS = (
    (torch.Tensor, "__repr__"),
    (torch.Tensor, "__format__"),
    (torch.UntypedStorage, "__repr__"),
    (torch.UntypedStorage, "__str__"),
    (torch.TypedStorage, "__repr__"),
    (torch.TypedStorage, "__str__"),
)
_BUSY_SECONDS = 0.1  # Torch's own repr would wait for the device anyway.

_patches = Patches()


class _Reprs:
    def __init__(self) -> None:
        self.are_on = False
        self.may_hide_error: Callable[[], bool] = lambda: True
        self.describing: set[int] = set()  # These threads want one line even of a healthy tensor.
        self._lock = threading.RLock()

    def patch_as_needed(self) -> None:
        with self._lock:
            if not (self.are_on or self.describing):
                _patches.undo()
                return
            for cls, name in _METHODS:
                _patches.wrap(cls, name, functools.partial(_safe, is_repr=name != "__format__"))


def line_of(value: Any, width: int = NARROW) -> str:
    """The one line of a tensor or a storage. It never raises an error of its own."""
    with contained("the safe display"):
        return tensor_line(value, width) if isinstance(value, torch.Tensor) else storage_line(value)
    return f"<{type(value).__name__} that saferepr cannot show>"


def _in_place_of_repr(value: Any) -> str:
    with contained("the safe display"):
        if isinstance(value, torch.Tensor):
            return tensor_in_rows(value)
    return line_of(value)


def _is_dead(value: Any, wait: float) -> bool:
    with contained("the safe display"), _torch.NoTorchFunction():
        holder = value if isinstance(value, torch.Tensor) else _torch.untyped(value)
        device = devices.device_for(holder.device)
        health = device.health(wait) if device else Health.HEALTHY
        # A device that is still busy after a fault may be waiting for the dead one.
        return health is Health.DEAD or (health is Health.BUSY and bool(devices.dead()))
    return False


def _is_the_devices(error: Exception, value: object) -> bool:
    """Whether the error comes of a dead device, or of a full one while someone is looking."""
    is_full = isinstance(error, torch.cuda.OutOfMemoryError) and _is_someone_looking()
    return isinstance(error, ours(RuntimeError)) and (is_full or _is_ours_to_show(value, 0.0))


def _is_ours_to_show(value: object, wait: float) -> bool:
    return _is_dead(value, wait) and (
        _is_someone_looking() or session.part(_Reprs).may_hide_error()
    )


def _is_someone_looking() -> bool:
    """Whether the text is for a person at a prompt, or for saferepr, and not for the program."""
    thread = threading.get_ident()
    is_asked_for = thread in session.part(Onlookers) or thread in session.part(_Reprs).describing
    has_prompt = bool(session.part(Attendants)) or hasattr(sys, "ps1")
    return is_asked_for or has_prompt or not is_the_programs(threading.current_thread())


def _needs_help(value: object, is_repr: bool) -> bool:
    # Torch's repr formats every element, and a probe for each would double its cost.
    if not (is_repr or devices.any_known_dead()):
        return False
    # Within `rescued()`, torch can format a dead number itself.
    is_rescued = not is_repr and torch.overrides.has_torch_function((value,))
    return not is_rescued and _is_ours_to_show(value, _BUSY_SECONDS)


def _safe(original: Callable[..., str], is_repr: bool) -> Callable[..., str]:
    def safe(self: Any, *args: Any, **kwargs: Any) -> str:
        __tracebackhide__ = True
        reprs = session.part(_Reprs)
        describing = threading.get_ident() in reprs.describing
        if describing and is_repr:
            return untraced(line_of, self)
        is_on = reprs.are_on or describing
        if not (is_on and untraced(_needs_help, self, is_repr)):
            try:
                return original(self, *args, **kwargs)
            except Exception as error:
                if not (is_on and untraced(_is_the_devices, error, self)):
                    drop_own_frames(error)
                    raise
        return untraced(_in_place_of_repr, self)

    _torch.hide_from_dynamo(safe)
    return functools.wraps(original)(safe)


def switch(on: bool, may_hide_error: Callable[[], bool]) -> None:
    """Turn the wrappers on or off. They ask `may_hide_error` before the program gets a text."""
    reprs = session.part(_Reprs)
    reprs.are_on, reprs.may_hide_error = on, may_hide_error
    reprs.patch_as_needed()


def with_one_line_reprs(describe: Callable[[], str]) -> str:
    """Call `describe` while every tensor's repr in this thread is its one line."""
    reprs, thread = session.part(_Reprs), threading.get_ident()
    if thread in reprs.describing:
        return describe()
    try:
        reprs.describing.add(thread)
        reprs.patch_as_needed()
        return describe()
    finally:
        reprs.describing.discard(thread)
        reprs.patch_as_needed()
