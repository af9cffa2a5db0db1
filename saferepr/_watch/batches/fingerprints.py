"""Fingerprints of values. They survive a move to the device, a reshape and a wider dtype."""

from __future__ import annotations

import array
import ctypes
import itertools
import math
import zlib
from collections import UserDict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from saferepr._base.interrupts import ours

_SAMPLED = 1024
_LARGEST_SUMMED = 1 << 22
_LONGEST_FIELD = 8192
_DEEPEST, _MOST_FIELDS = 4, 32


class Fingerprint(NamedTuple):
    elements: int
    checksum: int


def checksum_of(values: torch.Tensor) -> int:
    wide = values.detach().double().contiguous()
    return zlib.crc32(ctypes.string_at(wide.data_ptr(), wide.numel() * 8))


def fingerprint_of(tensor: torch.Tensor) -> Fingerprint:
    """For a tensor of a batch. Of a large one it takes a sample."""
    if (elements := tensor.numel()) <= _SAMPLED:
        return Fingerprint(elements, checksum_of(tensor))
    step = math.ceil(elements / _SAMPLED) | 1
    checksum = checksum_of(tensor.take(torch.arange(0, elements, step)))
    # Masks and labels can be so alike that a sample would not tell them apart.
    is_summed = not tensor.is_floating_point() and elements <= _LARGEST_SUMMED
    return Fingerprint(elements, checksum ^ (int(tensor.sum()) if is_summed else 0))


def has_fingerprint(value: object) -> bool:
    if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
        return False
    is_plain = not (value.is_nested or value.is_quantized or value.is_complex())
    return is_plain and value.numel() > 0


def fingerprint_of_field(value: Any) -> Fingerprint | None:
    """For a short run of numbers in one record: a tensor, an array, a list or a single number."""
    if type(value).__module__ == "numpy" and value.size <= _LONGEST_FIELD:
        value = value.ravel().tolist()
    if has_fingerprint(value):
        is_short = value.numel() <= _LONGEST_FIELD
        return Fingerprint(value.numel(), checksum_of(value)) if is_short else None
    numbers = [value] if isinstance(value, (int, float)) else value
    if not (_is_numbers(numbers) and len(numbers) <= _LONGEST_FIELD):
        return None
    try:
        return Fingerprint(len(numbers), zlib.crc32(array.array("d", numbers)))
    except ours(TypeError, OverflowError):  # Not all its items are such numbers.
        return None


def _is_numbers(value: object) -> bool:
    return type(value) is list and bool(value) and type(value[0]) in (int, float)


def fields_of(
    value: Any, path: tuple[object, ...] = ()
) -> Iterator[tuple[tuple[object, ...], Any]]:
    """The parts of a record or a batch, each by its path. It runs none of the user's code."""
    if isinstance(value, (torch.Tensor, int, float)) or _is_numbers(value):
        yield path, value
    elif type(value).__module__ == "numpy":
        yield from [(path, value)] if hasattr(value, "ravel") else []
    elif len(path) < _DEEPEST:
        for key, item in itertools.islice(_items_of(value), _MOST_FIELDS):
            yield from fields_of(item, (*path, key))


def _items_of(value: Any) -> Iterable[tuple[object, object]]:
    cls = type(value)
    if issubclass(cls, dict):
        return dict.items(value)
    if issubclass(cls, (list, tuple)):
        return enumerate((list if issubclass(cls, list) else tuple).__iter__(value))
    if not cls.__dictoffset__ or issubclass(cls, (type, torch.nn.Module)):
        return ()
    attributes: dict[object, Any] = object.__getattribute__(value, "__dict__")
    return _items_of(attributes.get("data")) if issubclass(cls, UserDict) else attributes.items()
