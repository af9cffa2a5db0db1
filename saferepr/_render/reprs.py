"""Wraps `repr` and `format` of tensors and storages, since containers call them on their items."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from saferepr import _torch
from saferepr._contain import contained
from saferepr._device import devices
from saferepr._device.interface import Health
from saferepr._interrupts import ours
from saferepr._patches import Patches
from saferepr._render.line import storage_line, tensor_line
from saferepr._state import session
from saferepr._untraced import untraced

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
        self.describing: set[int] = set()  # These threads want one line even of a healthy tensor.
        self._lock = threading.RLock()

    def patch_as_needed(self) -> None:
        with self._lock:
            if not (self.are_on or self.describing):
                _patches.undo()
                return
            for cls, name in _METHODS:
                _patches.wrap(cls, name, functools.partial(_safe, is_repr=name != "__format__"))


def line_of(value: Any) -> str:
    """Never raises an error of its own."""
    with contained("the safe display"):
        return tensor_line(value) if isinstance(value, torch.Tensor) else storage_line(value)
    return f"<{type(value).__name__} that saferepr cannot show>"


def _is_dead(value: Any, wait: float) -> bool:
    with contained("the safe display"), _torch.NoTorchFunction():
        holder = value if isinstance(value, torch.Tensor) else _torch.untyped(value)
        device = devices.device_for(holder.device)
        return device is not None and device.health(wait) is Health.DEAD
    return False


def _has_met_the_fault(value: object) -> bool:
    """For the RuntimeError that is being handled."""
    return bool(ours(RuntimeError)) and _is_dead(value, 0.0)


def _safe(original: Callable[..., str], is_repr: bool) -> Callable[..., str]:
    def safe(self: Any, *args: Any, **kwargs: Any) -> str:
        __tracebackhide__ = True
        reprs = session.part(_Reprs)
        describing = threading.get_ident() in reprs.describing
        if not (reprs.are_on or describing):
            return original(self, *args, **kwargs)
        # Torch's repr formats every element, and a probe for each would double its cost.
        is_worth_a_probe = is_repr or untraced(devices.any_known_dead)
        if (describing and is_repr) or (
            is_worth_a_probe and untraced(_is_dead, self, _BUSY_SECONDS)
        ):
            return untraced(line_of, self)
        try:
            return original(self, *args, **kwargs)
        except RuntimeError:
            if not untraced(_has_met_the_fault, self):
                raise
        return untraced(line_of, self)

    _torch.hide_from_dynamo(safe)
    return functools.wraps(original)(safe)


def switch(on: bool) -> None:
    reprs = session.part(_Reprs)
    reprs.are_on = on
    reprs.patch_as_needed()


def with_one_line_reprs(describe: Callable[[], str]) -> str:
    """Call it while every tensor's repr in this thread is its one line."""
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
