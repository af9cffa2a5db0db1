"""Keeps data sets, the environment, and data past the budget out of a fault file's pickles."""

from __future__ import annotations

import collections
import functools
import mmap
import os
import pickle
import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from saferepr._base.interrupts import ignoring
from saferepr._base.storing.secrets import Secrets
from saferepr._base.text import size_text
from saferepr._base.views import View
from saferepr._base.walking import items_of, pairs_of
from saferepr._replay.faultfile.placeholder import Placeholder
from saferepr._watch.recorder.notes import Container

_MOST_DATA = 128 << 20
_FREE_DATA = 256 << 10  # Even the smallest budget has room for options and labels.
_SMALL = 1 << 10
_LARGEST_BATCH = 1 << 20
# More objects than this in one collection make it a data set.
_MOST_OBJECTS = 4000
_BYTES_FOR_EACH_ITEM = 8

_TEXT = (str, bytes, bytearray, pickle.PickleBuffer)
_COLLECTIONS = (list, tuple, set, frozenset, dict)
_SCALARS = frozenset((int, float, bool, complex, str, bytes, type(None)))
_ARRAY_LIBRARIES = ("numpy", "pandas", "pyarrow")


class Allowance:
    """The bytes that a fault file may spend on data besides tensors. They count in its budget."""

    def __init__(self, budget: int) -> None:
        self._limit, self._spent = min(budget // 2, _MOST_DATA) + _FREE_DATA, 0

    @property
    def charged(self) -> int:
        return max(0, self._spent - _FREE_DATA)

    def grants(self, size: int) -> bool:
        if is_granted := size <= _SMALL or self._spent + size <= self._limit:
            self._spent += size
        return is_granted


@dataclass(frozen=True)
class EnvironmentCopy:
    """Stands for a copy of the environment with `own` added, or with None for `os.environ`."""

    own: object


class Trimmer:
    """Trims the objects of one pickle, and charges each of them once."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance, self._tensors = allowance, 0
        self.secrets = Secrets()
        # Each original is kept beside its result, so that its id is not reused.
        self._trimmed: dict[int, tuple[object, object]] = {}

    def trimmed(self, value: Any) -> Any:
        """`value` itself, or a copy with placeholders in it, or a placeholder.

        The pickler shows built-in collections and text to no hook, so this looks inside them.
        """
        cls = type(value)
        if cls is str and not self.secrets.is_environment(value):
            value = self.secrets.hidden_in_value(value)
            if len(value) <= _SMALL:
                return value
        elif cls in _SCALARS and cls is not str and (cls is not bytes or len(value) <= _SMALL):
            return value
        if id(value) not in self._trimmed:
            self._trimmed[id(value)] = value, value  # A cycle ends here.
            self._trimmed[id(value)] = value, self._trim(value)
        return self._trimmed[id(value)][1]

    def _trim(self, value: Any) -> object:
        cls = type(value)
        if cls is type(os.environ):
            return EnvironmentCopy(None)
        if cls is Container and value.keys and self.secrets.is_environment(value.plain()):
            return self._trim(value.plain())
        if self.secrets.is_environment(value):
            if not issubclass(cls, dict):
                return Placeholder("a copy of the environment")
            return EnvironmentCopy(self.trimmed(self.secrets.without_environment(value)))
        if cls in _TEXT:
            return self._if_granted(value, len(value) if cls is str else memoryview(value).nbytes)
        if issubclass(cls, torch.Tensor):
            return self._trim_tensor(value)
        if issubclass(cls, (*_COLLECTIONS, collections.deque)):
            return self._trim_collection(value)
        if _is_data_set(cls):
            return Placeholder(f"a data set ({cls.__name__})")
        if is_array(cls):
            return self._trim_array(value)
        return value

    def _if_granted(self, value: object, size: int) -> object:
        if self._allowance.grants(size):
            return value
        return Placeholder(f"a {type(value).__name__} of {size_text(size)}, over the budget")

    def _trim_collection(self, value: Any) -> object:
        cls, parts = type(value), _parts_of(value)
        too_many = _objects_in(parts) > _MOST_OBJECTS
        if too_many or not self._allowance.grants(_BYTES_FOR_EACH_ITEM * len(parts)):
            return Placeholder(f"a {cls.__name__} of {len(value):,} items")
        text = sum(
            len(part) for part in parts if type(part) in (str, bytes) and len(part) <= _SMALL
        )
        if (granted := self._if_granted(value, text)) is not value or cls not in _COLLECTIONS:
            return granted  # The items of a subclass are trimmed when it is reduced.
        # A dictionary's keys are the names by which code asks for its values.
        is_name = [cls is dict and not n % 2 and type(part) is str for n, part in enumerate(parts)]
        kept = [p if name else self.trimmed(p) for p, name in zip(parts, is_name, strict=True)]
        if all(new is old for new, old in zip(kept, parts, strict=True)):
            return value
        return dict(zip(kept[::2], kept[1::2], strict=True)) if cls is dict else cls(kept)

    def _trim_tensor(self, tensor: torch.Tensor) -> object:
        if isinstance(tensor, torch.nn.Parameter):
            return tensor
        self._tensors += 1
        if self._tensors > _MOST_OBJECTS:
            return self._one_of_many
        view = View.of(tensor) if tensor.is_cpu else None
        if view and view.span > _LARGEST_BATCH and any(view.address in m for m in self._mappings):
            return Placeholder(f"a memory-mapped tensor of {size_text(view.span)}")
        return tensor

    @functools.cached_property
    def _one_of_many(self) -> Placeholder:
        return Placeholder(f"a tensor past the first {_MOST_OBJECTS:,}")

    @functools.cached_property
    def _mappings(self) -> list[range]:
        """Where files are mapped, as far as the system tells. Shared memory is no file."""
        with ignoring(OSError), open("/proc/self/maps", "rb") as maps:
            lines = [line.split() for line in maps if b" /" in line and b" /dev/" not in line]
            return [range(*(int(end, 16) for end in line[0].split(b"-"))) for line in lines]
        return []

    def _trim_array(self, value: Any) -> object:
        is_table = type(value).__name__ == "DataFrame"
        size = int(value.memory_usage().sum()) if is_table else getattr(value, "nbytes", None)
        if type(size) is not int:
            return value
        mapped = _mapping_under(value)
        # A batch that was sliced from a mapped file is not the data set.
        if mapped is not None and (size > _LARGEST_BATCH or size >= len(mapped) // 2):
            return Placeholder(f"a memory-mapped array of {size_text(size)}")
        return self._if_granted(value, size)


def is_array(cls: type) -> bool:
    """Whether `cls` is an array or a table, which is charged as a whole."""
    return any(str(base.__module__).partition(".")[0] in _ARRAY_LIBRARIES for base in cls.__mro__)


def _parts_of(collection: Any) -> Collection[Any]:
    """A mapping's keys and values in turn, or a sequence's items. No subclass's code runs."""
    if (pairs := pairs_of(collection)) is not None:
        return [part for pair in pairs for part in pair]
    return items_of(collection) or []


def _objects_in(parts: Collection[Any]) -> int:
    """The number of objects in a collection. Rows count by their items, as episodes do."""
    counts = collections.Counter(map(type, parts))
    if len(counts) == 1 and 1 < counts[list] <= _MOST_OBJECTS:
        counts = collections.Counter(type(item) for row in parts for item in row)
    weights = (torch.nn.Parameter, torch.nn.Module)
    return sum(n for cls, n in counts.items() if not (cls in _SCALARS or issubclass(cls, weights)))


def _is_data_set(cls: type) -> bool:
    hugging_face = getattr(sys.modules.get("datasets"), "Dataset", None)
    kinds = (torch.utils.data.Dataset, *([hugging_face] if type(hugging_face) is type else []))
    return issubclass(cls, kinds) and not issubclass(cls, torch.nn.Module)


def _mapping_under(array: object) -> mmap.mmap | None:
    while is_array(type(array)) or type(array) is memoryview:
        array = array.obj if type(array) is memoryview else getattr(array, "base", None)
    return array if isinstance(array, mmap.mmap) else None
