"""Any object as one line. A failure is contained to the item that caused it."""

from __future__ import annotations

import dataclasses
from collections import UserDict, deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from saferepr._base.interrupts import ours
from saferepr._base.text import MAY_HAVE_CHANGED, one_line
from saferepr._base.views import View
from saferepr._base.walking import attributes_of, class_attribute, items_of, pairs_of
from saferepr._inspect.display.line import NARROW, view_line
from saferepr._inspect.display.modules import module_line
from saferepr._inspect.display.reprs import line_of, with_one_line_reprs
from saferepr._inspect.evidence.recall import GONE, may_have_changed
from saferepr._watch.recorder.notes import UNKNOWN, Container

_MOST_ITEMS = 10
_DEEPEST = 6
_LONGEST = 2000
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", dict: "{}"}
_COLLECTIONS = (list, tuple, set, frozenset, deque)


def describe(value: object, width: int = NARROW) -> str:
    """One line for `value`. Only a lone tensor is fitted to `width`."""
    if issubclass(type(value), torch.Tensor):
        return line_of(value, width)
    return with_one_line_reprs(lambda: _describe(value, (), _LONGEST))


def describe_noted(value: object) -> str:
    """One line for a variable at the culprit, which says so if the value may have changed."""
    if not may_have_changed(value):
        return describe(value)
    label = (
        "(holding objects that may have changed since)"
        if type(value) is Container
        else MAY_HAVE_CHANGED
    )
    return f"{label} {describe(value)}"


def is_tensor_or_storage(cls: type) -> bool:
    return issubclass(cls, (torch.Tensor, torch.UntypedStorage, torch.TypedStorage))


def is_holder(cls: type) -> bool:
    return issubclass(cls, (*_COLLECTIONS, dict, UserDict)) or dataclasses.is_dataclass(cls)


def shows_a_tensor(value: object, depth: int = 0) -> bool:
    """Whether a tensor is among the first items, at any depth."""
    if is_tensor_or_storage(type(value)):
        return True
    items = _items(value, 100 if depth == 0 else _MOST_ITEMS) or ()
    return depth < 4 and any(
        shows_a_tensor(part, depth + 1) for label, item in items for part in (*label, item)
    )


class _Field(str):
    """A label that is written `name=`."""


def _items(value: Any, most: int) -> Iterable[tuple[tuple[Any, ...], Any]] | None:
    """The first items of a holder, each after its label if it has one. None for other values."""
    cls = type(value)
    if (pairs := pairs_of(value, most)) is not None:
        return [((key,), item) for key, item in pairs]
    if cls is not torch.Size and (items := items_of(value, most)) is not None:
        if issubclass(cls, tuple) and (names := class_attribute(cls, "_fields")):
            return [((_Field(name),), item) for name, item in zip(names, items, strict=False)]
        return [((), item) for item in items]
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls) if field.repr]
        return [((_Field(name),), getattr(value, name)) for name in names if hasattr(value, name)]
    return None


def _describe(value: Any, parents: tuple[int, ...], room: int) -> str:
    cls = type(value)
    try:
        if is_tensor_or_storage(cls):
            return line_of(value)
        if issubclass(cls, torch.nn.Module):
            return module_line(value)
        if cls is View:
            return view_line(value)
        if cls is Container:
            return _describe(value.plain(), parents, room)
        if value is UNKNOWN or value is GONE:
            return "(not kept)"
        if (items := _items(value, _MOST_ITEMS + 1)) is None:
            return one_line(repr(value[:_LONGEST] if cls in (str, bytes) else value), _LONGEST // 4)
        hidden = id(value) in parents or len(parents) >= _DEEPEST
        parts = ["…"] if hidden else list(_parts(items, (*parents, id(value)), room))
        return _enclose(value, parts)
    except KeyboardInterrupt:
        raise
    except ours(BaseException) as error:  # The object's own code failed.
        failure = f"{cls.__name__} whose repr raised {type(error).__name__}"
    fields = [
        ((_Field(name),), item) for name, item in attributes_of(value, _MOST_ITEMS + 1).items()
    ]
    if not fields or id(value) in parents or len(parents) >= _DEEPEST:
        return f"<{failure}>"
    return f"<{failure}: {', '.join(_parts(fields, (*parents, id(value)), room))}>"


def _parts(
    items: Iterable[tuple[tuple[Any, ...], Any]], parents: tuple[int, ...], room: int
) -> Iterator[str]:
    for place, (label, item) in enumerate(items):
        if place == _MOST_ITEMS or room <= 0:
            yield "…"
            return
        prefix = "".join(
            f"{key}=" if type(key) is _Field else f"{_describe(key, parents, room)}: "
            for key in label
        )
        yield (part := prefix + _describe(item, parents, room))
        room -= len(part)


def _enclose(value: Any, parts: list[str]) -> str:
    cls, text = type(value), ", ".join(parts)
    if cls in _BRACKETS and (parts or cls is not set):
        comma = "," if cls is tuple and len(value) == 1 else ""
        return _BRACKETS[cls][0] + text + comma + _BRACKETS[cls][1]
    return (
        f"{cls.__name__}({{{text}}})"
        if issubclass(cls, (dict, UserDict))
        else f"{cls.__name__}({text})"
    )
