"""The "CUDA fault" entry among a stopped debugger's variables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any

import torch

from saferepr._diagnose import finder, variables
from saferepr._diagnose.diagnosis import Diagnosis, facts_of, headline_of
from saferepr._diagnose.target import of_frame, of_traceback
from saferepr._evidence import sources
from saferepr._evidence.recall import is_missing, may_have_changed
from saferepr._places import Owner
from saferepr._recorder.notes import Container
from saferepr._recorder.views import View, plain_torch
from saferepr._render.children import Text
from saferepr._render.describe import describe, describe_noted
from saferepr._text import MAY_HAVE_CHANGED

NAME = "CUDA fault"

_FACTS = (
    *("culprit", "after", "before", "surfaced"),
    *("operator", "module", "operand", "value", "position", "hint"),
)
_BUSY_SECONDS = 0.5
_LARGEST_COPY = 256 << 20


class Node:
    """A line of text whose children are made only when the user expands it."""

    def __init__(self, text: str, children: Callable[[], dict[str, object]]) -> None:
        self._text, self.children = text, children

    def __repr__(self) -> str:
        return self._text


def add_fault_entry(frame: FrameType, error: BaseException | None, undo: ExitStack) -> None:
    if not torch.cuda.is_initialized() or not (diagnosis := finder.diagnose(error, _BUSY_SECONDS)):
        return
    where = f" ({user.short})" if (user := facts_of(diagnosis).user) else ""
    entry = Node(headline_of(diagnosis) + where, functools.partial(_facts, diagnosis))
    traceback = error.__traceback__ if error else None
    positions = of_frame(frame).positions + of_traceback(traceback).positions
    for shown in {frame, *(at.frame for at in positions if at.owner is not Owner.TORCH)}:
        shown.f_locals[NAME] = entry
        undo.callback(_remove, shown)


def _remove(frame: FrameType) -> None:
    with suppress(KeyError, TypeError, ValueError):  # Python 3.13.0 cannot delete it.
        del frame.f_locals[NAME]


def _facts(diagnosis: Diagnosis) -> dict[str, object]:
    found = {"culprit": facts_of(diagnosis).user, **vars(facts_of(diagnosis))}
    facts: dict[str, object] = {k: Text(str(found[k])) for k in _FACTS if found[k] is not None}
    for frame in reversed(variables.at_culprit(diagnosis)):
        kept = {
            name: value
            for name, value in frame.values.items()
            if type(value) is Container or not is_missing(value)
        }
        steps = ", ".join(f"{name} = {value}" for name, value in kept.items() if type(value) is int)
        facts.setdefault(
            f"then, in {frame.location.function}",
            Node(steps[:200] or frame.location.short, functools.partial(_then, kept)),
        )
    return {**facts, "report": str(diagnosis), "replay": Text("evaluate saferepr.replay()")}


def _then(values: Mapping[Any, object]) -> dict[str, object]:
    return {_label(name, value): _noted(value) for name, value in values.items()}


def _label(name: object, value: object) -> str:
    is_present_state = type(value) is not Container and may_have_changed(value)
    return f"{name} {MAY_HAVE_CHANGED}" if is_present_state else str(name)


def _noted(value: object) -> object:
    if type(value) is View:
        return Node(describe(value), functools.partial(_copy_of, value))
    if type(value) is Container:
        items = dict(zip(value.keys or range(len(value.items)), value.items, strict=True))
        return Node(describe_noted(value), functools.partial(_then, items))
    return Text(describe(value)) if is_missing(value) else value


def _copy_of(view: View) -> dict[str, object]:
    with plain_torch():
        values = sources.noted_values(view) if view.span <= _LARGEST_COPY else None
    return {} if values is None else {"cpu": values}
