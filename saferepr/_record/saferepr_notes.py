"""Notes what a value is now, cheaply, and without keeping it alive. Runs in every watched call.

A note is one of:

- a number, string or other plain value, as it is;
- for a tensor, the tuple (address, dtype, shape, strides, device, requires_grad);
- for a small tuple, list or mapping, the list [type, keys or None, notes of its items];
- a weak reference to any other object, or UNKNOWN; for a variable without a value, UNBOUND;
- Held, around an object that is kept on purpose.
"""

from __future__ import annotations

from collections import UserDict
from collections.abc import Iterable
from types import CellType
from typing import Any
from weakref import ref

import torch

from saferepr import _torch
from saferepr._record.saferepr_slots import UNBOUND
from saferepr._saferepr_untraced import untraced

UNKNOWN = object()

_PLAIN, _TENSOR, _SEQUENCE, _DICT, _USER_DICT, _WEAK, _CELL, _OPAQUE = range(8)
_PLAIN_TYPES = (
    *(int, float, bool, complex, str, type(None), range),
    *(torch.dtype, torch.device, torch.Size, torch.layout),
)
_MOST_ITEMS = (32, 12, 4, -1)  # by depth
_MOST_TYPES = 4096
_COMPLEX = frozenset((torch.complex32, torch.complex64, torch.complex128))
_address_of = _torch.address_of


class Held:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def _kind_of(cls: type) -> int:
    if cls in _PLAIN_TYPES or (cls.__module__ == "numpy" and issubclass(cls, _numpy_scalar(cls))):
        return _PLAIN
    if issubclass(cls, torch.Tensor):
        # Never weakly: torch.utils.swap_tensors refuses a tensor that has a weak reference.
        return _OPAQUE if _torch.has_own_dispatch(cls) else _TENSOR
    if issubclass(cls, (tuple, list)):
        return _SEQUENCE if cls in (tuple, list) or hasattr(cls, "_fields") else _OPAQUE
    if issubclass(cls, dict):
        return _DICT
    if cls is CellType:
        return _CELL
    if UserDict in cls.__mro__:
        return _USER_DICT
    return _WEAK if cls.__weakrefoffset__ else _OPAQUE


def _numpy_scalar(cls: type) -> tuple[type, ...]:
    return tuple(base for base in cls.__mro__ if base.__name__ == "number")


class _Kinds(dict[type, int]):
    def __missing__(self, cls: type) -> int:
        if len(self) > _MOST_TYPES:
            self.clear()
        kind = self[cls] = untraced(_kind_of, cls)
        return kind


_kinds = _Kinds()


def note_all(values: Iterable[Any], in_use: set[int], depth: int = 0) -> list[Any]:
    """A note of each value. Adds to `in_use` the number of each 2 MiB page of device memory met.

    Call it with torch functions disabled.
    """
    notes: list[Any] = []
    for value in values:
        kind = _kinds[type(value)]
        if kind == _CELL:
            value = _contents(value)
            kind = _kinds[type(value)]
        if kind == _PLAIN:
            notes.append(value)
        elif kind == _TENSOR:
            try:
                at, dtype, device = _address_of(value), value.dtype, value.device
                if dtype in _COMPLEX and value.is_conj():
                    at = 0  # its bytes are not its values
                notes.append((at, dtype, value.shape, value.stride(), device, value.requires_grad))
            except RuntimeError:  # sparse, nested, or inside a functorch transform
                notes.append(_note_without_memory(value))
                continue
            if not value.is_cpu:
                in_use.add(at >> 21)
        elif kind == _WEAK:
            notes.append(ref(value))
        elif kind == _SEQUENCE and len(value) <= _MOST_ITEMS[depth]:
            notes.append([type(value), None, note_all(value, in_use, depth + 1)])
        elif kind in (_DICT, _USER_DICT):
            notes.append(_note_mapping(value, kind, in_use, depth))
        else:
            notes.append(UNBOUND if value is UNBOUND else UNKNOWN)
    return notes


def hold_all(values: Iterable[Any], _: object = None) -> list[Any]:
    return [Held(_contents(value) if type(value) is CellType else value) for value in values]


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def _note_without_memory(tensor: torch.Tensor) -> Any:
    return (
        (0, tensor.dtype, tensor.shape, None, tensor.device, False) if tensor.is_sparse else UNKNOWN
    )


def _note_mapping(mapping: Any, kind: int, in_use: set[int], depth: int) -> Any:
    """Goes around the mapping's own methods, which are the user's code."""
    items = mapping if kind == _DICT else object.__getattribute__(mapping, "__dict__").get("data")
    if not isinstance(items, dict) or dict.__len__(items) > _MOST_ITEMS[depth]:
        return UNKNOWN
    if not dict.__len__(items):
        return [type(mapping), [], []]
    pairs = dict(dict.items(items))  # a copy, since another thread may change it
    for key in pairs:
        if _kinds[type(key)] != _PLAIN:
            return UNKNOWN
    return [type(mapping), list(pairs), note_all(pairs.values(), in_use, depth + 1)]
