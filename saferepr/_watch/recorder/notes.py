"""Notes what a value is now, without keeping it alive. This runs in every watched call.

The note of a number or a short string is the value itself, that of a tensor is a View, and that of
a small tuple, list or mapping is a Container. Any other object gets a weak reference, or UNKNOWN.
"""

from __future__ import annotations

import weakref
from collections import UserDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from types import CellType
from typing import Any

import torch

from saferepr._base import _torch
from saferepr._base.interrupts import ours
from saferepr._base.views import View
from saferepr._watch.recorder.slots import UNBOUND

UNKNOWN = object()

_PLAIN_TYPES = (
    *(int, float, bool, complex, type(None), range, type(UNBOUND)),
    *(torch.dtype, torch.device, torch.Size, torch.layout),
)
MOST_ITEMS_BY_DEPTH = (32, 12, 4, -1)
LONGEST_TEXT = 10_000
_MOST_TYPES = 4096


@dataclass(slots=True, eq=False)
class Container:
    """A tuple, list or mapping as it was. Its class may reject a View, so it is built late."""

    cls: type
    keys: list[object] | None
    items: list[object]

    def plain(self) -> object:
        """The same in built-in types alone."""
        items = [item.plain() if isinstance(item, Container) else item for item in self.items]
        if self.keys is not None:
            return dict(zip(self.keys, items, strict=True))
        return items if self.cls is list else tuple(items)


@dataclass(slots=True, eq=False)
class Held:
    """An object that is kept on purpose. For a tensor, `writes` tells if it has changed since."""

    value: object
    writes: int | None = None

    def has_changed(self) -> bool:
        if self.writes is None or not isinstance(self.value, torch.Tensor):
            return False
        with _torch.NoTorchFunction():
            return _torch.writes_to(self.value) != self.writes


class Kind(Enum):
    """`notes.h` has the same, in the same order."""

    PLAIN = auto()
    TEXT = auto()
    TENSOR = auto()
    SEQUENCE = auto()
    DICT = auto()
    USER_DICT = auto()
    CELL = auto()
    REFERABLE = auto()
    OPAQUE = auto()


def is_plain_type(cls: type) -> bool:
    """Whether its instances are small and never change."""
    is_numpy_number = cls.__module__ == "numpy" and "number" in (c.__name__ for c in cls.__mro__)
    return cls in _PLAIN_TYPES or is_numpy_number


def kind_of(cls: type) -> Kind:
    if is_plain_type(cls):
        return Kind.PLAIN
    if cls is str:
        return Kind.TEXT
    if issubclass(cls, torch.Tensor):
        # It is never referred to weakly, since torch.utils.swap_tensors refuses such a tensor.
        return Kind.OPAQUE if _torch.has_own_dispatch(cls) else Kind.TENSOR
    if issubclass(cls, (tuple, list)):
        return Kind.SEQUENCE if cls in (tuple, list) or hasattr(cls, "_fields") else Kind.OPAQUE
    if issubclass(cls, dict):
        return Kind.DICT
    if cls is CellType:
        return Kind.CELL
    if UserDict in cls.__mro__:
        return Kind.USER_DICT
    return Kind.REFERABLE if cls.__weakrefoffset__ else Kind.OPAQUE


class Noter:
    """Use it with torch functions disabled. It runs none of the user's code."""

    def __init__(self) -> None:
        self._notes_by_kind: dict[Kind, Callable[[Any, int], object]] = {
            Kind.PLAIN: lambda value, depth: value,
            Kind.TEXT: self._text,
            Kind.TENSOR: self._tensor,
            Kind.SEQUENCE: self._sequence,
            Kind.DICT: self._dict,
            Kind.USER_DICT: self._user_dict,
            Kind.CELL: self._cell,
            Kind.REFERABLE: self._referable,
            Kind.OPAQUE: self._opaque,
        }
        # The types are in the values too, so that their ids are not reused.
        self._notes_by_type: dict[int, tuple[type, Callable[[Any, int], object]]] = {}

    def note(self, value: object, depth: int = 0) -> object:
        # Types go by id, since hashing one may run the code of its metaclass.
        _, note = self._notes_by_type.get(id(type(value))) or self._learn(type(value))
        return note(value, depth)

    def note_all(self, values: Sequence[object], depth: int = 0) -> list[object]:
        return [self.note(value, depth) for value in values]

    def _learn(self, cls: type) -> tuple[type, Callable[[Any, int], object]]:
        if len(self._notes_by_type) > _MOST_TYPES:
            self._notes_by_type.clear()
        return self._notes_by_type.setdefault(id(cls), (cls, self._notes_by_kind[kind_of(cls)]))

    def _text(self, text: str, depth: int) -> object:
        return text if len(text) <= LONGEST_TEXT else self._opaque(text, depth)

    def _tensor(self, tensor: torch.Tensor, depth: int) -> object:
        return View.of_noted(tensor) or UNKNOWN

    def _sequence(self, items: Sequence[object], depth: int) -> object:
        if len(items) > MOST_ITEMS_BY_DEPTH[depth]:
            return self._opaque(items, depth)
        return Container(type(items), None, self.note_all(items, depth + 1))

    def _dict(self, mapping: dict[object, object], depth: int) -> object:
        return self._mapping(mapping, mapping, depth)

    def _user_dict(self, mapping: UserDict[object, object], depth: int) -> object:
        return self._mapping(
            mapping, object.__getattribute__(mapping, "__dict__").get("data"), depth
        )

    def _mapping(self, mapping: object, items: object, depth: int) -> object:
        """This goes around the mapping's own methods, which are the user's code."""
        if not isinstance(items, dict) or dict.__len__(items) > MOST_ITEMS_BY_DEPTH[depth]:
            return self._opaque(mapping, depth)
        pairs = list(dict.items(items))  # It is a copy, since another thread may change the dict.
        if any(self.note(key, depth + 1) is not key for key, _ in pairs):
            return self._opaque(mapping, depth)
        notes = [self.note(item, depth + 1) for _, item in pairs]
        return Container(type(mapping), [key for key, _ in pairs], notes)

    def _cell(self, cell: CellType, depth: int) -> object:
        try:
            return self.note(cell.cell_contents, depth)
        except ours(ValueError):
            return UNBOUND

    def _referable(self, value: object, depth: int) -> object:
        return weakref.ref(value)

    def _opaque(self, value: object, depth: int) -> object:
        return UNKNOWN


class Holder(Noter):
    """Keeps the objects themselves, for the error that the guard is about to raise."""

    def _tensor(self, tensor: torch.Tensor, depth: int) -> object:
        return Held(tensor, _torch.writes_to(tensor))

    def _referable(self, value: object, depth: int) -> object:
        return Held(value)

    def _opaque(self, value: object, depth: int) -> object:
        return Held(value)
