"""Fingerprints of values. They survive a move to the device, a reshape and a wider dtype.

A batch's budget is counted in objects and elements, so that a run's report never depends on timing.
"""

from __future__ import annotations

import array
import ctypes
import marshal
import math
import sys
import zlib
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from saferepr._base import _torch
from saferepr._base.interrupts import ours
from saferepr._base.views import View
from saferepr._base.walking import Member, Walk, is_a, items_of, members

_SAMPLED = 1024
_SUMMED_AT_ONCE = 15_000
_DEEPEST = 4
# A batch itself may cost this much.
_MOST_PARTS, _MOST_TENSORS, _MOST_SUMMED = 256, 64, 1 << 22
# The records that go into a collate_fn may cost this much, in all and each.
_MOST_FIELDS, _MOST_NUMBERS = 1024, 1 << 17
_MOST_FIELDS_OF_ONE, _LONGEST_TUPLE_OF_FIELDS = 16, 8

_NUMBERS = frozenset(map(id, (int, float, bool)))
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Fingerprint(NamedTuple):
    elements: int
    checksum: int


def checksum_of(values: torch.Tensor) -> int:
    wide = values.double().contiguous()
    return zlib.crc32(ctypes.string_at(_torch.address_of(wide), wide.numel() * 8))


def fingerprint_of(tensor: torch.Tensor) -> Fingerprint:
    """The fingerprint of a batch's tensor, which for a large one rests on a sample."""
    if (elements := tensor.numel()) <= _SAMPLED:
        return Fingerprint(elements, checksum_of(tensor))
    places = torch.arange(0, elements, math.ceil(elements / _SAMPLED) | 1, device="cpu")
    # `take` lacks kernels for the rarer dtypes.
    sample = tensor.view(_SIGNED[tensor.element_size()]).take(places).view(tensor.dtype)
    # Masks and labels can be so alike that a sample would not tell them apart.
    total = _sum_of(tensor) if _summed_in(tensor) else 0
    return Fingerprint(elements, checksum_of(sample) ^ total)


def _sum_of(tensor: torch.Tensor) -> int:
    if tensor.dtype is torch.long:
        return int(tensor.sum())
    # Torch sums a copy in int64. Large ones, batch after batch, would fragment the heap.
    return sum(
        int(part.sum(dtype=torch.long)) for part in tensor.reshape(-1).split(_SUMMED_AT_ONCE)
    )


def _summed_in(tensor: torch.Tensor) -> int:
    is_summed = not tensor.is_floating_point() and tensor.numel() <= _MOST_SUMMED
    return tensor.numel() if is_summed else 0


def tensors_of_batch(batch: object) -> list[tuple[Fingerprint, tuple[int, ...]]]:
    """The fingerprint and shape of as many of a batch's tensors as the budget allows."""
    found, left = [], _MOST_SUMMED
    walk = Walk(_parts_of, deepest=_DEEPEST, widest=_MOST_PARTS // 8, most=_MOST_PARTS)
    for reached in walk.under([("batch", batch)]):
        if (tensor := _plain_tensor(reached.value)) is not None and _summed_in(tensor) <= left:
            left -= _summed_in(tensor)
            found.append((fingerprint_of(tensor), tuple(tensor.shape)))
            if len(found) == _MOST_TENSORS:
                break
    return found


def pack_fields(records: Any) -> bytes:
    """The fingerprints of those short runs of numbers that every one of the records has."""
    if type(records) is not list or not 0 < len(records) <= _MOST_FIELDS:
        return b""
    most, left = min(_MOST_FIELDS_OF_ONE, _MOST_FIELDS // len(records)), _MOST_NUMBERS
    # A field such as an image is left out, so that it does not use up what the labels need.
    longest = 2 * _MOST_NUMBERS // len(records)
    by_path: dict[object, list[tuple[int, int]]] = defaultdict(list)
    for record in records:
        for reached in Walk(_fields_of, deepest=_DEEPEST, most=most).under([("", _run(record))]):
            if found := _fingerprint_of_run(reached.value, min(longest, left)):
                left -= found[0]
                by_path[tuple(each.key for each in reached.trail)].append(found)
    return marshal.dumps([field for field in by_path.values() if len(field) == len(records)])


def unpack_fields(packed: bytes) -> list[list[Fingerprint]]:
    fields = marshal.loads(packed) if packed else []
    return [[Fingerprint(*each) for each in field] for field in fields]


def _parts_of(value: object, most: int) -> list[Member]:
    return [] if is_a(value, torch.Tensor, torch.nn.Module) else members(value, most)


def _fields_of(value: object, most: int) -> list[Member]:
    """A record's members. A long sequence has none: it is one field's data."""
    if len(items_of(value, _LONGEST_TUPLE_OF_FIELDS + 1) or ()) > _LONGEST_TUPLE_OF_FIELDS:
        return []
    if type(value) is list and value and id(type(value[0])) in _NUMBERS:
        return []
    return [(spelling, key, _run(item)) for spelling, key, item in _parts_of(value, most)]


def _run(value: object) -> object:
    """A number as a list of one, since a walk passes over numbers. Anything else as it is."""
    return [value] if id(type(value)) in _NUMBERS else value


def _plain_tensor(value: Any) -> torch.Tensor | None:
    """The value as a dense tensor of real numbers on the CPU, without its subclass's methods."""
    if not issubclass(type(value), torch.Tensor) or _torch.has_own_dispatch(type(value)):
        return None
    tensor = torch.Tensor.detach(value)
    view = View.of(tensor) if tensor.is_cpu else None
    return tensor if view and view.elements and not (view.dtype.is_complex or view.is_neg) else None


def _fingerprint_of_run(value: Any, longest: int) -> tuple[int, int] | None:
    if type(value) is list or type(value) is tuple:
        return _fingerprint_of_numbers(value) if 0 < len(value) <= longest else None
    if (tensor := _plain_tensor(value)) is not None:
        return (tensor.numel(), checksum_of(tensor)) if tensor.numel() <= longest else None
    numpy = sys.modules.get("numpy")
    if numpy is None or not is_a(value, numpy.ndarray, numpy.number):
        return None
    value = numpy.asarray(value)
    if value.dtype.kind not in "biuf" or not 0 < value.size <= longest:
        return None
    with numpy.errstate(all="ignore"):
        return value.size, zlib.crc32(value.astype("d").tobytes())


def _fingerprint_of_numbers(items: Any) -> tuple[int, int] | None:
    # Any other item would be asked for its `__float__`.
    if not _NUMBERS.issuperset(map(id, map(type, items))):
        return None
    try:
        return len(items), zlib.crc32(array.array("d", items))
    except ours(OverflowError):
        return None
