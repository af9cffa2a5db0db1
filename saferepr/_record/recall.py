"""Turns a call's notes back into values, in which a tensor that was only noted is a View."""

from __future__ import annotations

import weakref
from collections import UserDict
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from saferepr._places import Location
from saferepr._record.progress import LeftCall
from saferepr._record.saferepr_call import Call
from saferepr._record.saferepr_notes import UNKNOWN, Held
from saferepr._record.saferepr_slots import UNBOUND
from saferepr._record.saferepr_stack import outermost_first
from saferepr._record.views import View


class Gone:
    """An object that was freed after the call."""


GONE = Gone()


@dataclass(frozen=True)
class Container:
    """A tuple, list or mapping as it was. Its class may reject a View, so it is built late."""

    cls: type
    keys: list[Any] | None
    items: list[Any]

    def plain(self) -> Any:
        """The same in built-in types alone."""
        items = [item.plain() if isinstance(item, Container) else item for item in self.items]
        if self.keys is not None:
            return dict(zip(self.keys, items, strict=True))
        return items if self.cls is list else tuple(items)


def build(cls: Any, keys: list[Any] | None, items: list[Any]) -> Any:
    if keys is None:
        return cls(*items) if hasattr(cls, "_fields") else cls(items)
    mapping = dict(zip(keys, items, strict=True))
    try:
        built = cls(mapping)
    except Exception:  # its constructor wants something else
        return mapping
    return built if isinstance(built, (dict, UserDict)) and len(built) == len(keys) else mapping


def recall(note: Any) -> Any:
    kind = type(note)
    if kind is Held:
        return note.value
    if kind is tuple:
        address, strides, (dtype, shape, device, requires_grad) = note
        return View(address, dtype, tuple(shape), strides, device, requires_grad)
    if kind is list:
        return Container(note[0], note[1], [recall(item) for item in note[2]])
    if kind is weakref.ref:
        return GONE if (alive := note()) is None else alive
    return note


def plain(value: Any) -> Any:
    return value.plain() if isinstance(value, Container) else value


def leaves(value: Any) -> list[Any]:
    if isinstance(value, Container):
        return [leaf for item in value.items for leaf in leaves(item)]
    return [value]


def is_missing(value: Any) -> bool:
    """Whether part of it cannot be had as it was. A CPU tensor's memory does not freeze."""
    return any(
        leaf is UNKNOWN or leaf is GONE or (isinstance(leaf, View) and leaf.device.type == "cpu")
        for leaf in leaves(value)
    )


@dataclass(frozen=True)
class Scope:
    """A frame at one moment."""

    code: CodeType
    location: Location
    variables: dict[str, Any]
    globals: dict[str, Any] | None


@dataclass(frozen=True)
class ModuleCall:
    module: torch.nn.Module
    args: Any
    kwargs: Any
    callers: int  # how many of the call's scopes lie outside it


def scopes_of(call: Call | LeftCall) -> list[Scope]:
    """Outermost first."""
    return [_scope(*entry) for entry in outermost_first(call.stack) if isinstance(entry, tuple)]


def _scope(
    code: CodeType,
    offset: int,
    names: Sequence[str] = (),
    notes: Sequence[Any] = (),
    namespace: dict[str, Any] | None = None,
) -> Scope:
    values = zip(names, map(recall, notes), strict=True)
    bound = {name: value for name, value in values if value is not UNBOUND and name.isidentifier()}
    return Scope(code, Location.at(code, offset), bound, namespace)


def module_calls_of(call: Call) -> list[ModuleCall]:
    """The outermost and the innermost, as far as they are still alive."""
    noted: list[tuple[int, list[Any]]] = []
    callers = 0
    for entry in outermost_first(call.stack):
        if isinstance(entry, tuple):
            callers += 1
        else:
            noted.append((callers, entry))
    found = [(callers, [*map(recall, notes)]) for callers, notes in noted[:1] + noted[1:][-1:]]
    return [
        ModuleCall(parts[0], parts[1], parts[2], callers)
        for callers, parts in found
        if len(parts) == 3 and isinstance(parts[0], torch.nn.Module)
    ]


def arguments_of(call: Call) -> dict[str, Any]:
    kwargs = {name: plain(recall(note)) for name, note in call.kwargs.items()}
    return call.operator.bind([plain(recall(note)) for note in call.args], kwargs)
