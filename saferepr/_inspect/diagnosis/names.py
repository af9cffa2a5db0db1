"""Finds tensors by the names that the user's code has for them, without running any of it."""

from __future__ import annotations

import ast
import itertools
import types
from collections import UserDict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import torch

from saferepr._base import _torch
from saferepr._base.interrupts import ours
from saferepr._base.places import Location, Owner, owner_of
from saferepr._base.source_code import expression_at, paths_in
from saferepr._base.views import View
from saferepr._watch.recorder.notes import Container

_MOST_OBJECTS = 200_000
_LEAVES = (str, bytes, int, float, type, types.ModuleType, type(None))


def _attributes(value: object) -> dict[str, Any]:
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except ours(AttributeError):
        found = {}
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType):
                try:
                    found[name] = slot.__get__(value)
                except ours(AttributeError):
                    continue
    return found


def members(value: Any) -> Iterator[tuple[str, object]]:
    """What `value` holds, each with the suffix that reaches it, such as `.weight` or `['ids']`."""
    cls = type(value)
    if cls is Container:
        yield from members(value.plain())
    elif issubclass(cls, torch.nn.Module):
        for name, member in _torch.members_of(value).items():
            yield f"[{name}]" if name.isdigit() else f".{name}", member
        yield from ((f".{n}", v) for n, v in _attributes(value).items() if not n.startswith("_"))
    elif issubclass(cls, (dict, UserDict)):
        pairs = (
            dict.items(value)
            if issubclass(cls, dict)
            else _attributes(value).get("data", {}).items()
        )
        for place, (key, item) in enumerate(list(pairs)):
            yield f"[{key!r}]" if type(key) in (str, int) else f"[<key {place}>]", item
    elif issubclass(cls, (list, tuple, deque, set, frozenset)):
        fields = getattr(cls, "_fields", ())
        for place, item in enumerate(itertools.islice(value, _MOST_OBJECTS)):
            yield f".{fields[place]}" if place < len(fields) else f"[{place}]", item
    elif cls is types.MethodType:
        yield ".__self__", value.__self__
    elif not issubclass(cls, _LEAVES):
        yield from ((f".{name}", item) for name, item in _attributes(value).items())


def _captured(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """A function's closure and the globals that it names go by their own names."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ours(ValueError):
            continue
    if owner_of(code.co_filename) is Owner.USER:
        yield from (
            (n, function.__globals__[n]) for n in code.co_names if n in function.__globals__
        )


def tensors_in(roots: Iterable[tuple[str, object]]) -> Iterator[tuple[str, torch.Tensor | View]]:
    """Each tensor or View under the named roots, once, by its shortest path."""
    pending, seen = deque(roots), dict[int, object]()
    while pending and len(seen) < _MOST_OBJECTS:
        path, value = pending.popleft()
        if issubclass(type(value), _LEAVES) or id(value) in seen:
            continue
        seen[id(value)] = value  # It is kept, so that its id is not reused.
        if issubclass(type(value), (torch.Tensor, View)):
            yield path, cast("torch.Tensor | View", value)
        elif type(value) is types.FunctionType:
            pending.extend(_captured(value))
        else:
            pending.extend((path + suffix, member) for suffix, member in members(value))


def _follow(path: ast.expr, variables: Mapping[str, object]) -> tuple[str, object, bool]:
    """The longest prefix of `path` that is plain data, its value, and whether that is all of it."""
    if isinstance(path, ast.Name):
        return path.id, variables.get(path.id), True
    assert isinstance(path, (ast.Attribute, ast.Subscript))
    text, value, whole = _follow(path.value, variables)
    suffix = ast.unparse(path)[len(text) :]
    if whole and not issubclass(type(value), (torch.Tensor, View)):
        for found, member in members(value):
            if found == suffix:
                return text + suffix, member, True
    return text, value, False


def named_at(location: Location, variables: Mapping[str, object]) -> dict[str, object]:
    """The values that the expression at `location` names."""
    followed = (_follow(path, variables) for path in paths_in(expression_at(location)))
    return {text: value for text, value, _ in followed if not issubclass(type(value), _LEAVES)}
