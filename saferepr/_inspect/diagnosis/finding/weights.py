"""Finds a weight or buffer that already held NaN or infinity when the culprit ran."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from saferepr._base.extremes import Extremes
from saferepr._base.views import View
from saferepr._base.walking import Member, Reached, Walk, is_a, members
from saferepr._inspect.diagnosis.names import Frames
from saferepr._inspect.evidence import sources
from saferepr._inspect.evidence.recall import ModuleCall

_MOST_BYTES, _MOST_FRAMES = 1 << 30, 32


@dataclass(frozen=True)
class BadWeight:
    name: str
    holds: str
    is_parameter: bool
    is_statistic: bool  # A normalization layer keeps it as a running average.
    is_upstream: bool  # Its module took part in computing the operand.

    def __str__(self) -> str:
        return f"{self.name} already holds {self.holds}"


@dataclass(frozen=True)
class Weights:
    bad: BadWeight | None = None
    are_sound: bool = False  # All of them were read, and none is bad.


def inspect_weights(frames: Frames, calls: list[ModuleCall], upstream: list[object]) -> Weights:
    """Reads the modules that the culprit's frames can see, and first those that are `upstream`."""
    used = [*upstream, *(call.module for call in calls)]
    parts = {id(each.value) for each in Walk(_parts).under(("", module) for module in used)}
    found = sorted(_named_state(frames, calls), key=lambda each: id(each[1].value) not in parts)
    read, are_sound = 0, True
    for name, reached in found:
        tensor = reached.value
        if (read := read + tensor.numel() * tensor.element_size()) > _MOST_BYTES:
            return Weights()
        is_certain = sources.source_of(tensor) in sources.CERTAIN
        if (values := sources.values_of(tensor) if is_certain else None) is None:
            are_sound = False
        elif holds := _flaw_of(values, reached):
            kind = is_a(tensor, torch.nn.Parameter), _is_statistic(reached)
            return Weights(BadWeight(name, holds, *kind, is_upstream=id(tensor) in parts))
    return Weights(are_sound=are_sound)


def _flaw_of(values: torch.Tensor, reached: Reached) -> str | None:
    if (extremes := Extremes.of(values)).nans:
        return "NaN"
    # Any other buffer may be a mask, which holds -inf on purpose.
    must_be_finite = is_a(reached.value, torch.nn.Parameter) or _is_statistic(reached)
    return "infinity" if extremes.infinities and must_be_finite else None


def _is_statistic(reached: Reached) -> bool:
    return reached.holder is not None and reached.key in ("running_mean", "running_var")


def _named_state(frames: Frames, calls: list[ModuleCall]) -> Iterator[tuple[str, Reached]]:
    walk = Walk(_parts)
    for depth in frames.users()[:_MOST_FRAMES]:
        present = frames.present(depth)
        for name, noted in frames.variables(depth).items():
            value = _as_parameter(noted, present.get(name))
            is_state = is_a(value, torch.nn.Module, torch.nn.Parameter)
            qualifier = frames.qualifier(name, depth) if is_state else None
            for reached in [] if qualifier is None else _state_under(walk, name, value):
                yield f"{reached.path}{qualifier}", reached
    for call in calls:  # The user has no name for these.
        for reached in _state_under(walk, "", call.module):
            path = ".".join(each.key for each in reached.trail[1:])
            yield f"the {path} of {type(call.module).__name__}", reached


def _as_parameter(noted: object, now: Any) -> object:
    """A note does not tell a parameter from a result, but the variable may still hold it."""
    is_same = type(noted) is View and is_a(now, torch.nn.Parameter) and View.of_noted(now) == noted
    return now if is_same else noted


def _state_under(walk: Walk, name: str, module: object) -> Iterator[Reached]:
    for reached in walk.under([(name, module)]):
        # In training, running statistics are not used, and this very batch may have hit them.
        is_unused = _is_statistic(reached) and vars(reached.trail[-2].value).get("training")
        if (
            is_a(reached.value, torch.Tensor)
            and reached.value.is_floating_point()
            and not is_unused
        ):
            yield reached


def _parts(value: object, most: int) -> list[Member]:
    """A module's children, parameters and buffers. Its other tensors may be this step's results."""
    if not is_a(value, torch.nn.Module):
        return []
    return [each for each in members(value, most) if each[1] not in vars(value)]
