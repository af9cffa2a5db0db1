"""Reads a data set and a sampler's indices without running their code or keeping them alive."""

from __future__ import annotations

import sys
import types
import weakref
from typing import Any

import torch
from torch.utils.data import Subset

from saferepr._base.interrupts import ours
from saferepr._base.walking import class_attribute, is_a

Key = int | str

_MOST_KEYS, _LONGEST_KEY, _DEEPEST_SUBSET = 4096, 256, 8
# The `__getitems__` of these modules return the records in the order of their indices.
_ORDERLY = ("datasets.arrow_dataset",)


class Identity:
    """Recognises one object later on."""

    def __init__(self, value: object) -> None:
        # A tensor is never referred to weakly, since torch.utils.swap_tensors refuses such a one.
        try:
            self._reference = None if is_a(value, torch.Tensor) else weakref.ref(value)
        except ours(TypeError):
            self._reference = None
        self._stamp = _stamp_of(value)

    def is_of(self, value: object) -> bool:
        if self._reference:
            return value is not None and self._reference() is value
        return _stamp_of(value) == self._stamp

    def is_same_as(self, other: Identity) -> bool:
        # A freed object's id is reused, but its weak reference is not.
        return self._reference is other._reference and self._stamp == other._stamp


def _stamp_of(value: Any) -> tuple[int, ...]:
    """An id alone could be that of a later list, which is made anew in each epoch."""
    is_sequence = type(value) is list or type(value) is tuple
    content = (len(value), *map(id, value[:2]), *map(id, value[-2:])) if is_sequence else ()
    return id(value), id(type(value)), *content


def keys_in(index: Any, is_batched: bool) -> list[Key] | None:
    """What a sampler has asked for, or None if that is too much, or not numbers or short text."""
    if _is_array(index):
        index = index.tolist() if index.nbytes <= 8 * _MOST_KEYS else None
    cls = type(index)
    if not (cls is list or cls is range or (cls is tuple and is_batched)):
        index = [] if is_batched else [index]
    keys = [_as_key(item) for item in index[: _MOST_KEYS + 1]]
    is_plain = 0 < len(keys) <= _MOST_KEYS and None not in keys
    return [key for key in keys if key is not None] if is_plain else None


def under_subsets(dataset: Any, keys: list[Key] | None) -> tuple[object, list[Key] | None]:
    """The innermost data set into which `keys` can be followed, and their counterparts there."""
    for _ in range(_DEEPEST_SUBSET):
        if type(dataset) is not Subset or not (inner := _picked(dataset.indices, keys)):
            break
        dataset, keys = dataset.dataset, inner
    return dataset, keys


def keeps_order(dataset: Any) -> bool:
    """Whether a batch's records come in the order of its indices. `__getitems__` may sort them."""
    for _ in range(_DEEPEST_SUBSET):
        if type(dataset) is Subset:
            dataset = dataset.dataset
    fetch = class_attribute(type(dataset), "__getitems__")
    return fetch is None or (type(fetch) is types.FunctionType and fetch.__module__ in _ORDERLY)


def _picked(indices: Any, keys: list[Key] | None) -> list[Key] | None:
    cls = type(indices)
    if not (keys and (cls is list or cls is range or cls is tuple or _is_array(indices))):
        return None
    try:
        picked = indices[keys] if _is_array(indices) else [indices[key] for key in keys]
    except ours(TypeError, IndexError):
        return None
    return keys_in(picked, is_batched=True)


def _is_array(value: Any) -> bool:
    """Whether the value is a plain CPU tensor or NumPy array, of at most one dimension."""
    if type(value) is torch.Tensor:
        return value.is_cpu and value.layout == torch.strided and value.ndim <= 1
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(value) is numpy.ndarray and value.ndim <= 1


def _as_key(item: Any) -> Key | None:
    if type(item) is int:
        return item
    if type(item) is str:
        return item if len(item) <= _LONGEST_KEY else None
    numpy = sys.modules.get("numpy")
    if numpy and is_a(item, numpy.integer):
        return int(numpy.generic.item(item))
    return _as_key(item.item()) if _is_array(item) and not item.ndim else None
