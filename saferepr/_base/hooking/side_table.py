"""Keeps something about an object without storing it there, and only while the object lives."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class SideTable(Generic[Key, Value]):
    """A weak mapping by identity. Python's would call `__hash__`, and torch's `__class__`."""

    def __init__(self) -> None:
        self._rows: dict[int, tuple[weakref.ref[Key], Value]] = {}

    def __iter__(self) -> Iterator[Key]:
        keys = [reference() for reference, _ in list(self._rows.values())]
        return (key for key in keys if key is not None)

    def __len__(self) -> int:
        return len(self._rows)

    def get(self, key: Key) -> Value | None:
        row = self._rows.get(id(key))
        return row[1] if row and row[0]() is key else None

    def add(self, key: Key, value: Value) -> Value:
        # The callback is built in, so that no signal handler's exception is lost inside it.
        forget = functools.partial(self._rows.pop, id(key))
        self._rows[id(key)] = weakref.ref(key, forget), value
        return value
