"""Tells plain data, such as options, from objects that carry code or tensors."""

from __future__ import annotations

import argparse
import pathlib
import types

from saferepr._base.walking import items_of, pairs_of

_PLAIN = (
    *(bool, int, float, complex, str, bytes, type(None)),
    *(pathlib.PurePath, pathlib.PosixPath, pathlib.WindowsPath),
)
_HOLDERS = (list, tuple, set, frozenset, dict, argparse.Namespace, types.SimpleNamespace)
_MOST_ITEMS = 2000


def is_plain(value: object, depth: int = 0) -> bool:
    if (cls := type(value)) in _PLAIN:
        return True
    if cls not in _HOLDERS or depth > 5:
        return cls.__module__ == "torch" and cls.__name__ in ("dtype", "Size")
    pairs = pairs_of(getattr(value, "__dict__", value), _MOST_ITEMS) or ()
    items = items_of(value, _MOST_ITEMS + 1) or [part for pair in pairs for part in pair]
    return len(items) <= _MOST_ITEMS and all(is_plain(item, depth + 1) for item in items)
