"""The "CUDA fault" entry among a stopped debugger's variables: `cuda_fault` in expressions."""

from __future__ import annotations

import builtins
import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from types import FrameType

from saferepr._base.hooking.patches import Patches
from saferepr._base.places import Owner
from saferepr._base.running_code import remember_sources
from saferepr._base.state import session
from saferepr._base.text import MAY_HAVE_CHANGED, listed, size_text
from saferepr._base.views import View, plain_torch
from saferepr._inspect.diagnosis.diagnosis import (
    ONLY_ON_A_GPU,
    Diagnosis,
    HolderDict,
    culprit_of,
    facts_of,
    headline_of,
    variable_of,
)
from saferepr._inspect.diagnosis.finding import finder, variables
from saferepr._inspect.diagnosis.target import guard_error, of_frame, of_traceback
from saferepr._inspect.display.children import Child, Node, Text, attribute
from saferepr._inspect.display.describe import describe
from saferepr._inspect.evidence import sources
from saferepr._inspect.evidence.bad_elements import Suspicion
from saferepr._inspect.evidence.recall import is_missing, may_have_changed
from saferepr._watch.device import devices
from saferepr._watch.recorder.notes import Container

IDENTIFIER = "cuda_fault"
NAMES = _FOR_FAULT, _FOR_NAN = "CUDA fault", "NaN or infinity"

_TEXTS = (
    "culprit",
    "after",
    "before",
    "surfaced",
    "operator",
    "kernel",
    "module",
    "operand",
    "variable",
    "hint",
)
_BUSY_SECONDS = 0.5


class _FaultNode(Node):
    """A node whose children are its attributes too."""

    def __getattr__(self, name: str) -> object:
        # Debuggers probe for special names, which must not cost the children.
        for child in () if name.startswith("__") else self.expand():
            if child.expression == f"{{}}.{name}":
                return child.value
        raise AttributeError(f"the fault has no {name!r} here")


def add_fault_entry(frame: FrameType, error: BaseException | None, undo: ExitStack) -> None:
    remember_sources()  # The user may be about to save a fix.
    may_have_fault = devices.in_use() or guard_error(error)
    if not may_have_fault or not (diagnosis := finder.diagnose(error, _BUSY_SECONDS)):
        return
    name = _FOR_NAN if facts_of(diagnosis).kind == "non-finite" else _FOR_FAULT
    where = f" ({user.short})" if (user := facts_of(diagnosis).user) else ""
    children = functools.cache(functools.partial(_facts, diagnosis))
    entry = _FaultNode(headline_of(diagnosis) + where, children)
    if culprit := culprit_of(diagnosis):
        session.part(Suspicion).breach = culprit.breach
        undo.callback(setattr, session.part(Suspicion), "breach", None)
    (for_console := Patches()).set(builtins, IDENTIFIER, entry)
    undo.callback(for_console.undo)
    traceback = error.__traceback__ if error else None
    positions = of_frame(frame).positions + of_traceback(traceback).positions
    for shown in {frame, *(at.frame for at in positions if at.owner is not Owner.TORCH)}:
        shown.f_locals[name] = entry
        undo.callback(_remove, shown, name)


def _remove(frame: FrameType, name: str) -> None:
    with suppress(KeyError, TypeError, ValueError):  # Python 3.13.0 cannot delete it.
        del frame.f_locals[name]


def _facts(diagnosis: Diagnosis) -> list[Child]:
    facts = facts_of(diagnosis)
    found = {"culprit": facts.user, **vars(facts)}
    found["variable"] = variable_of(diagnosis)
    shown = {name: Text(str(found[name])) for name in _TEXTS if found[name] is not None}
    numbers = {
        name: found[name] for name in ("value", "position", "records") if found[name] is not None
    }
    replay = attribute("replay", Text("evaluate saferepr.replay()"))
    return [
        *(attribute(name, fact) for name, fact in {**shown, **numbers}.items()),
        *_holders(facts.holders or []),
        *_frames(diagnosis),
        attribute("report", Text(str(diagnosis))),
        *([] if facts.kind in ONLY_ON_A_GPU else [replay]),
    ]


def _holders(holders: list[HolderDict]) -> Iterator[Child]:
    texts = {each["name"]: _holder_text(each) for each in holders}
    rows = [
        Child(name, Text(text), f"{{}}.holder_{n}") for n, (name, text) in enumerate(texts.items())
    ]
    if rows:
        summary = ", ".join(f"{each['name']} {size_text(each['bytes'])}" for each in holders)
        yield attribute("holders", _FaultNode(summary, lambda: rows))


def _holder_text(holder: HolderDict) -> str:
    others = f", also held by {listed(holder['shared_with'], 2)}" if holder["shared_with"] else ""
    return size_text(holder["bytes"]) + others


def _frames(diagnosis: Diagnosis) -> Iterator[Child]:
    """A child for each frame, innermost first. Functions of the same name are numbered."""
    seen: list[str] = []
    for frame in reversed(variables.at_culprit(diagnosis)):
        seen.append(function := frame.location.function)
        title = function if seen.count(function) == 1 else f"{function} {seen.count(function)}"
        kept = {
            name: value
            for name, value in frame.values.items()
            if type(value) is Container or not is_missing(value)
        }
        steps = ", ".join(f"{name} = {value}" for name, value in kept.items() if type(value) is int)
        children = functools.cache(functools.partial(_then, kept))
        entry = _FaultNode(steps[:200] or frame.location.short, children)
        yield Child(f"then, in {title}", entry, f"{{}}.{frame_identifier(title)}")


def frame_identifier(title: str) -> str:
    return "in_" + "_".join(re.findall(r"\w+", title))


def _then(values: Mapping[str, object]) -> list[Child]:
    with plain_torch():
        return [
            Child(_label(name, value), _usable(value), f"{{}}.{name}")
            for name, value in values.items()
        ]


def _label(name: str, value: object) -> str:
    return f"{name} {MAY_HAVE_CHANGED}" if may_have_changed(value) else name


def _usable(value: object) -> object:
    """A note as an object that expressions can work with. It runs none of the user's code."""
    if type(value) is Container:
        return value.plain(_usable)
    if type(value) is View and (tensor := sources.noted_tensor(value)) is not None:
        return tensor
    return Text(describe(value)) if type(value) is View or is_missing(value) else value
