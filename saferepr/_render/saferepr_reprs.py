"""Wraps `repr` and `format` of tensors and storages, since containers call them on their items."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from saferepr import _torch
from saferepr._contain import contained
from saferepr._device import devices
from saferepr._device.interface import Health
from saferepr._render.line import storage_line, tensor_line
from saferepr._saferepr_untraced import untraced

_METHODS = (
    (torch.Tensor, "__repr__"),
    (torch.Tensor, "__format__"),
    (torch.UntypedStorage, "__repr__"),
    (torch.UntypedStorage, "__str__"),
    (torch.TypedStorage, "__repr__"),
    (torch.TypedStorage, "__str__"),
)
_BUSY_SECONDS = 0.1  # torch's own repr would wait for the device anyway

_replaced: dict[tuple[type, str], tuple[Any, Any]] = {}  # the class's own method, and our wrapper
_holders = 0
_lock = threading.RLock()
_describing: set[int] = set()  # threads that want one line even of a healthy tensor


def line_of(value: Any) -> str:
    """Never raises."""
    with contained():
        return tensor_line(value) if isinstance(value, torch.Tensor) else storage_line(value)
    return f"<{type(value).__name__} that saferepr cannot show>"


def _is_dead(value: Any, wait: float) -> bool:
    with contained(), _torch.NoTorchFunction():
        holder = value if isinstance(value, torch.Tensor) else _torch.untyped(value)
        device = devices.device_for(holder.device)
        return device is not None and device.health(wait) is Health.DEAD
    return False


def _safe(original: Callable[..., str], is_repr: bool) -> Callable[..., str]:
    def safe(self: Any, *args: Any, **kwargs: Any) -> str:
        __tracebackhide__ = True
        if not _holders:
            return original(self, *args, **kwargs)
        describing = is_repr and threading.get_ident() in _describing
        if describing or untraced(_is_dead, self, _BUSY_SECONDS):
            return untraced(line_of, self)
        try:
            return original(self, *args, **kwargs)
        except RuntimeError:
            if not untraced(_is_dead, self, 0.0):
                raise
        return untraced(line_of, self)

    _torch.hide_from_dynamo(safe)
    return functools.wraps(original)(safe)


def hold() -> None:
    """Keep the wrappers on until the matching `release`."""
    global _holders
    with _lock:
        _holders += 1
        for cls, name in _METHODS:
            if (cls, name) not in _replaced:
                wrapper = _safe(getattr(cls, name), is_repr=name != "__format__")
                _replaced[cls, name] = vars(cls).get(name), wrapper
                setattr(cls, name, wrapper)


def release() -> None:
    global _holders
    with _lock:
        _holders -= 1
        for (cls, name), (original, wrapper) in list(_replaced.items()):
            # One that another library has wrapped in turn stays, and passes through.
            if not _holders and vars(cls).get(name) is wrapper:
                del _replaced[cls, name]
                if original is None:
                    delattr(cls, name)
                else:
                    setattr(cls, name, original)


@contextmanager
def one_line_reprs() -> Iterator[None]:
    thread = threading.get_ident()
    nested = thread in _describing
    hold()
    _describing.add(thread)
    try:
        yield
    finally:
        if not nested:
            _describing.discard(thread)
        release()
