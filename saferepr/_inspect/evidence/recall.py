"""Turns a call's notes back into values, in which a tensor that was only noted is a View."""

from __future__ import annotations

import weakref
from collections import UserDict
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from saferepr._base import _torch
from saferepr._base.interrupts import ignoring
from saferepr._base.places import Location
from saferepr._base.storing.stored_names import stored
from saferepr._base.views import View
from saferepr._watch.recorder.call import Call, KernelCall, Noted
from saferepr._watch.recorder.notes import UNKNOWN, Container, Held, is_plain_type
from saferepr._watch.recorder.slots import UNBOUND
from saferepr._watch.recorder.stack import NotedCode, NotedFrame, NotedStack, namespace_of


class Gone:
    """An object that was freed after the call, or a tensor that was written to."""


GONE = Gone()


@stored
def build(cls: Any, keys: list[object] | None, items: list[object]) -> object:
    """Rebuilds a Container in a copy, where a mapping may have its own class again."""
    plain = Container(cls, keys, items).plain()
    if keys is not None:
        with ignoring(Exception):  # Its constructor may want something else.
            if isinstance(built := cls(plain), (dict, UserDict)) and len(built) == len(keys):
                return built
    return plain


def recall(note: object) -> object:
    if type(note) is Held:
        return GONE if note.has_changed() else note.value
    if type(note) is Container:
        return Container(note.cls, note.keys, [recall(item) for item in note.items])
    if type(note) is weakref.ref:
        return GONE if (alive := note()) is None else alive
    return note


def plain(value: object) -> Any:
    return value.plain() if type(value) is Container else value


def leaves(value: object) -> list[object]:
    if type(value) is Container:
        return [leaf for item in value.items for leaf in leaves(item)]
    return [value]


def is_missing(value: object) -> bool:
    """Whether part of it cannot be had as it was. A CPU tensor's memory does not freeze."""
    return any(
        leaf is UNKNOWN or leaf is GONE or (type(leaf) is View and leaf.device.type == "cpu")
        for leaf in leaves(value)
    )


def may_have_changed(value: object) -> bool:
    """Whether it holds an object of which only the identity was noted, and not the state."""
    return not all(map(_is_frozen, leaves(value)))


def _is_frozen(leaf: Any) -> bool:
    if issubclass(type(leaf), torch.Tensor):  # Only in inference mode do writes go uncounted.
        with _torch.NoTorchFunction():
            return View.of(leaf) is not None and not leaf.is_inference()
    return leaf is UNKNOWN or leaf is GONE or type(leaf) in (View, str) or is_plain_type(type(leaf))


@dataclass(frozen=True)
class Scope:
    """A frame at one moment."""

    code: CodeType
    location: Location
    variables: dict[str, object]
    globals: dict[str, object] | None


@dataclass(frozen=True)
class ModuleCall:
    module: torch.nn.Module
    args: object
    kwargs: object
    callers: int  # This many of the call's scopes lie outside it.


def scopes_of(call: Noted) -> list[Scope]:
    return scopes_in(call.stack)


def scopes_in(stack: NotedStack) -> list[Scope]:
    """The stack's frames, outermost first."""
    return [_scope_of(frame) for frame in reversed(stack.frames)]


def _scope_of(frame: NotedFrame) -> Scope:
    values = zip(frame.names, map(recall, frame.notes), strict=True)
    bound = {name: value for name, value in values if value is not UNBOUND and name.isidentifier()}
    code = frame.code.get() if isinstance(frame.code, NotedCode) else frame.code
    return Scope(code, Location.at(code, frame.offset), bound, _globals_of(frame))


def _globals_of(frame: NotedFrame) -> dict[str, object] | None:
    if not isinstance(frame.globals, weakref.ref):
        return frame.globals
    return None if (module := frame.globals()) is None else namespace_of(module)


def module_calls_of(call: Noted) -> list[ModuleCall]:
    """The outermost and the innermost call of a module, as far as those are still alive."""
    frames = len(call.stack.frames)
    return [
        ModuleCall(module, recall(noted.args), recall(noted.kwargs), frames - noted.inner_frames)
        for noted in call.stack.module_calls
        if isinstance(module := recall(noted.module), torch.nn.Module)
    ]


def views_noted_by(call: Call | KernelCall) -> list[View]:
    notes = (
        [*call.args, *call.kwargs.values()]
        if isinstance(call, Call)
        else [*call.arguments.values()]
    )
    notes += [note for frame in call.stack.frames for note in frame.notes]
    notes += [note for noted in call.stack.module_calls for note in (noted.args, noted.kwargs)]
    return [leaf for note in notes for leaf in leaves(note) if type(leaf) is View]


def arguments_of(call: Call | KernelCall) -> dict[str, Any]:
    if isinstance(call, KernelCall):
        return {name: plain(recall(note)) for name, note in call.arguments.items()}
    kwargs = {name: plain(recall(note)) for name, note in call.kwargs.items()}
    return call.operator.bind([plain(recall(note)) for note in call.args], kwargs)
