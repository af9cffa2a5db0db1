"""The tensors that the user has names for at the culprit, and their values."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType

import torch

from saferepr._base.views import View
from saferepr._inspect.diagnosis.names import named_at, tensors_in
from saferepr._inspect.evidence import sources
from saferepr._inspect.evidence.recall import ModuleCall, Scope, plain
from saferepr._watch.recorder.notes import Container

# These are the variables of the frames that are still alive, as they are now.
Present = Mapping[CodeType, Mapping[str, object]]

_MOST_IN_A_FRAME = 200
_LARGEST = 1 << 24


@dataclass(frozen=True)
class Suspect:
    name: str
    view: View
    access: sources.Access
    is_on_the_line: bool  # The running expression names it, or it was passed to the model.

    def values(self) -> torch.Tensor | None:
        return sources.load(self.view, self.access) if self.view.elements <= _LARGEST else None


def suspects_by_frame(
    scopes: list[Scope], modules: list[ModuleCall], present: Present
) -> Iterator[tuple[Scope | None, list[Suspect]]]:
    """The user's frames, innermost first. Last come the arguments that a library gave the model."""
    for scope in reversed(scopes):
        if scope.location.is_users:
            yield scope, _in_frame(scope, present)
        elif scope.location.in_graph:  # Any of its variables may have gone into the graph.
            noted = {name: value for name, value in scope.variables.items() if _is_data(value)}
            yield scope, _suspects(noted, {}, is_on_the_line=True)
    for call in modules[:1]:
        given = plain(call.kwargs) if type(call.kwargs) is Container else {}
        yield None, _suspects({**given, "args": call.args}, {}, is_on_the_line=True)


def _in_frame(scope: Scope, present: Present) -> list[Suspect]:
    is_script = scope.code.co_name == "<module>"
    now = {**(scope.globals or {}), **present.get(scope.code, {})}
    # A function's line may name a global, which was noted only if the script uses it too.
    known = scope.variables if is_script else {**_globals_of(scope), **scope.variables}
    named = _suspects(named_at(scope.location, known), now, is_on_the_line=True)
    noted = {name: value for name, value in scope.variables.items() if _is_data(value)}
    others = _suspects(noted, now, is_on_the_line=False)
    return [*named, *(each for each in others if each.name not in {n.name for n in named})]


def root_of(path: str) -> str:
    return re.split(r"[.\[]", path)[0]


def _globals_of(scope: Scope) -> dict[str, object]:
    return {n: v for n, v in (scope.globals or {}).items() if n in scope.code.co_names}


def _is_data(value: object) -> bool:
    return type(value) in (View, Container) or issubclass(type(value), torch.Tensor)


def _suspects(
    roots: Mapping[str, object], now: Mapping[str, object], is_on_the_line: bool
) -> list[Suspect]:
    found = []
    # An object that is only being called, such as a model, is not searched.
    data = [(n, v) for n, v in roots.items() if _is_data(v) or isinstance(v, (dict, list, tuple))]
    for name, value in itertools.islice(tensors_in(data), _MOST_IN_A_FRAME):
        if isinstance(value, View) and value.device.type == "cpu":
            value = _still_there(name, value, now)
        if isinstance(value, View):
            view, access = value, sources.access_to_noted(value)
        elif dense := View.of(value):
            view, access = dense, sources.access_to(value, dense)
        else:
            continue
        access = sources.confirmed(access, view)
        is_certain = access.source in sources.CERTAIN or view.device.type == "cpu"
        if view.elements and is_certain and access.read:
            found.append(Suspect(name, view, access, is_on_the_line))
    return found


def _still_there(name: str, view: View, now: Mapping[str, object]) -> torch.Tensor | View:
    """The CPU's memory does not freeze, so its present values count only where they match."""
    root = root_of(name)
    holders = (
        [(root, now[root])] if root in now and not isinstance(now[root], torch.nn.Module) else []
    )
    for _, tensor in itertools.islice(tensors_in(holders), _MOST_IN_A_FRAME):
        if isinstance(tensor, torch.Tensor) and View.of(tensor) == view:
            return tensor
    return view
