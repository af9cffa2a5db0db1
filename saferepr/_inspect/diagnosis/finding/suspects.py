"""The tensors that the user has names for at the culprit, and their values."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from saferepr._base.views import View
from saferepr._base.walking import is_a
from saferepr._inspect.diagnosis.names import Frames, is_data, named_at, paths_to
from saferepr._inspect.evidence import sources
from saferepr._inspect.evidence.recall import ModuleCall, plain
from saferepr._watch.recorder.notes import Container

_MOST_IN_A_FRAME, _MOST_FRAMES = 200, 32
_LARGEST = 1 << 26


@dataclass(frozen=True)
class Suspect:
    name: str
    view: View
    access: sources.Access
    depth: int  # The name belongs to the frame at this depth.
    # The report puts this after the name. Without one the name would mislead, and is never shown.
    qualifier: str | None
    is_on_the_line: bool  # The running expression names it, or it was passed to the model.
    is_argument: bool = False  # The name is only that of a keyword in the call of the model.

    def values(self) -> torch.Tensor | None:
        return sources.load(self.view, self.access) if self.view.elements <= _LARGEST else None


def suspects_by_frame(frames: Frames, modules: list[ModuleCall]) -> Iterator[list[Suspect]]:
    """The user's frames, innermost first. Last come the arguments that the model was given."""
    places = [scope.location for scope in frames.scopes]
    depths = [n for n, at in enumerate(places) if at.is_users or at.in_graph][::-1]
    for depth in depths[:_MOST_FRAMES]:
        noted = {name: v for name, v in frames.scopes[depth].variables.items() if is_data(v)}
        if places[depth].in_graph:  # Any of its variables may have gone into the graph.
            inputs = _suspects(frames, depth, noted, is_on_the_line=True)
            # Only Inductor's graphs lead back to a line inside the compiled function.
            yield inputs if frames.user < depth else [replace(s, qualifier="") for s in inputs]
            continue
        named = _suspects(frames, depth, named_at(places[depth], frames.variables(depth)), True)
        others = _suspects(frames, depth, noted, is_on_the_line=False)
        yield [*named, *(each for each in others if each.name not in {n.name for n in named})]
    for call in modules[:1]:
        yield [*_arguments_of(call)]


def _arguments_of(call: ModuleCall) -> Iterator[Suspect]:
    given = plain(call.kwargs) if type(call.kwargs) is Container else {}
    for root, value in [*given.items(), ("", call.args)]:
        for name, view, access in _readable(root, value, None):
            qualifier = " (the model's argument)" if root else None
            yield Suspect(name, view, access, call.callers, qualifier, True, is_argument=True)


def arguments_as_suspects(arguments: Mapping[str, object], depth: int) -> Iterator[Suspect]:
    """The tensors in what a framework has handed to the model."""
    for root, value in arguments.items():
        for name, tensor in itertools.islice(
            paths_to([(root, value)], torch.Tensor), _MOST_IN_A_FRAME
        ):
            for _, view, access in _readable(name, tensor, None):
                yield Suspect(name, view, access, depth, "", True, is_argument=True)


def _suspects(
    frames: Frames, depth: int, roots: Mapping[str, object], is_on_the_line: bool
) -> list[Suspect]:
    present = frames.present(depth)
    found = (
        Suspect(*each, depth, frames.qualifier(root, depth), is_on_the_line)
        for path, value in roots.items()
        for root in [path.replace("[", ".").partition(".")[0]]
        for each in _readable(path, value, present.get(root))
    )
    return list(itertools.islice(found, _MOST_IN_A_FRAME))


def _readable(path: str, held: object, now: object) -> Iterator[tuple[str, View, sources.Access]]:
    """The tensors in a variable whose values are certain. `now` is what the variable is now."""
    # An object that is only being called, such as a model, is not searched.
    if not (is_data(held) or is_a(held, dict, list, tuple)):
        return
    for name, value in itertools.islice(
        paths_to([(path, held)], torch.Tensor, View), _MOST_IN_A_FRAME
    ):
        if isinstance(value, View) and value.device.type == "cpu":
            value = _still_there(value, now)
        if isinstance(value, View):
            view, access = value, sources.access_to_noted(value)
        elif dense := View.of(value):
            view, access = dense, sources.access_to(value, dense)
        else:
            continue
        access = sources.confirmed(access, view)
        is_certain = access.source in sources.CERTAIN or view.device.type == "cpu"
        if view.elements and is_certain and access.read:
            yield name, view, access


def _still_there(view: View, now: object) -> torch.Tensor | View:
    """The CPU tensor that a view was noted from, if the variable still holds it, else the view."""
    holders = [] if is_a(now, torch.nn.Module) else [("", now)]
    held = itertools.islice(paths_to(holders, torch.Tensor), _MOST_IN_A_FRAME)
    return next((tensor for _, tensor in held if View.of(tensor) == view), view)
