"""Notes what a value is now, cheaply, and without keeping it alive. Runs in watched calls.

A note is one of:

- a number, string or other plain value, as it is;
- for a tensor, the tuple (address, strides, (dtype, shape, device, requires_grad));
- for a small tuple, list or mapping, the list [type, keys or None, notes of its items];
- a weak reference to any other object, or UNKNOWN; for a variable without a value, UNBOUND;
- Held, around an object that is kept on purpose.
"""

from __future__ import annotations

from collections import UserDict
from collections.abc import Iterable
from operator import attrgetter
from types import CellType
from typing import Any
from weakref import ref

import torch

from saferepr import _torch
from saferepr._device.interface import PAGE_BITS, Pages
from saferepr._record.saferepr_slots import UNBOUND
from saferepr._saferepr_untraced import untraced

UNKNOWN = object()

_PLAIN_TYPES = (
    *(int, float, bool, complex, str, type(None), range, type(UNBOUND)),
    *(torch.dtype, torch.device, torch.Size, torch.layout),
)
_PLAIN, _TENSOR, _SEQUENCE, _DICT, _USER_DICT, _WEAK, _CELL, _OPAQUE = range(8)
_MOST_ITEMS = (32, 12, 4, -1)  # by depth
_MOST_TYPES = 4096
_COMPLEX = frozenset((torch.complex32, torch.complex64, torch.complex128))
_address_of = _torch.address_of
_attributes_of = attrgetter("dtype", "shape", "device", "requires_grad")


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


def note_all(values: Iterable[Any], pages: Pages, depth: int = 0) -> list[Any]:
    """A note of each value. Call it with torch functions disabled."""
    notes: list[Any] = []
    for value in values:
        if (kind := _kinds[type(value)]) == _CELL:
            value = _contents(value)
            kind = _kinds[type(value)]
        if kind == _TENSOR:
            try:
                at, attributes = _address_of(value), _attributes_of(value)
                if at >> PAGE_BITS not in pages and not value.is_cpu:
                    note_new_page(at, pages)
                if attributes[0] in _COMPLEX and value.is_conj():
                    at = 0  # its bytes are not its values
                notes.append((at, value.stride(), attributes))
            except RuntimeError:  # sparse, nested, or inside a functorch transform
                notes.append((0, None, _attributes_of(value)) if value.is_sparse else UNKNOWN)
        elif kind == _PLAIN:
            notes.append(value)
        elif kind == _WEAK:
            notes.append(ref(value))
        elif kind == _SEQUENCE and len(value) <= _MOST_ITEMS[depth]:
            notes.append([type(value), None, note_all(value, pages, depth + 1)])
        elif kind in (_DICT, _USER_DICT):
            notes.append(_note_mapping(value, kind, pages, depth))
        else:
            notes.append(UNKNOWN)
    return notes


def note_new_page(address: int, pages: Pages) -> None:
    """It may lie in a segment that is not ready for rescue."""
    pages.add(address >> PAGE_BITS)
    pages.due = 0


def hold_all(values: Iterable[Any], _: object = None) -> list[Any]:
    return [Held(_contents(value) if type(value) is CellType else value) for value in values]


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def _note_mapping(mapping: Any, kind: int, pages: Pages, depth: int) -> Any:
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
    return [type(mapping), list(pairs), note_all(pairs.values(), pages, depth + 1)]
