"""Finds the modules, optimizers, schedulers and gradient scalers that the program holds."""

from __future__ import annotations

import itertools
import sys
import types
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from saferepr._base import _torch
from saferepr._base.places import Owner
from saferepr._base.threads import top_frames
from saferepr._base.walking import Member, Walk, is_a, members
from saferepr._inspect.diagnosis.diagnosis import Diagnosis
from saferepr._inspect.diagnosis.finding import variables
from saferepr._inspect.diagnosis.target import Target, of_frame
from saferepr._watch.optimizers.hooks import unwrapped

_DEEPEST, _MOST_MEMBERS = 6, 1000
_NOT_ENTERED = (torch.Tensor, types.FunctionType, torch.utils.data.Dataset)


@dataclass
class Holdings:
    """What a checkpoint saves, by the shortest expression for it, in the user's frames if any."""

    modules: dict[str, torch.nn.Module] = field(default_factory=dict)
    optimizers: dict[str, Optimizer] = field(default_factory=dict)
    schedulers: dict[str, LRScheduler] = field(default_factory=dict)
    scalers: dict[str, Any] = field(default_factory=dict)


def find_holdings(target: Target, diagnosis: Diagnosis) -> Holdings:
    walk = Walk(_inside, deepest=_DEEPEST, widest=_MOST_MEMBERS)
    found = [reached for roots in _roots(target, diagnosis) for reached in walk.under(roots)]

    def of_kind(kind: Any, same_as: Any = lambda value: value) -> dict[str, Any]:
        named: dict[int, tuple[str, object]] = {}
        for each in found:
            if issubclass(type(each.value), kind) and id(same_as(each.value)) not in named:
                named[id(same_as(each.value))] = each.path, each.value
        return _with_distinct_names(list(named.values()))

    modules = of_kind(torch.nn.Module, _torch.without_wrappers)
    inner = {
        id(m) for outer in modules.values() for m in [*_torch.without_wrappers(outer).modules()][1:]
    }
    schedulers = of_kind(LRScheduler)
    parts = {id(part) for each in schedulers.values() for part in vars(each).get("_schedulers", ())}
    return Holdings(
        {
            name: module
            for name, module in modules.items()
            if id(_torch.without_wrappers(module)) not in inner and _has_state(module)
        },
        of_kind(Optimizer, unwrapped),
        {name: each for name, each in schedulers.items() if id(each) not in parts},
        {name: each for name, each in of_kind(torch.amp.GradScaler).items() if each.is_enabled()},
    )


def _has_state(module: torch.nn.Module) -> bool:
    return next(itertools.chain(module.parameters(), module.buffers()), None) is not None


def _with_distinct_names(pairs: list[tuple[str, object]]) -> dict[str, Any]:
    """Numbers the names that recur, since two frames may each have a `model`."""
    named: dict[str, object] = {}
    for name, value in pairs:
        candidates = itertools.chain([name], (f"{name}#{n}" for n in itertools.count(2)))
        named[next(each for each in candidates if each not in named)] = value
    return named


def _roots(target: Target, diagnosis: Diagnosis) -> list[list[tuple[str, object]]]:
    """The user's variables, outermost first, and then those of libraries."""
    running = [of_frame(top).positions for top in top_frames().values()]
    positions = [at for each in (target.positions, *running) for at in each]
    users = [at.variables for at in positions if at.owner is Owner.USER]
    users += [at.frame.f_globals for at in positions if at.owner is Owner.USER]
    users += [vars(sys.modules["__main__"])]
    users += [frame.values for frame in variables.at_culprit(diagnosis) if frame.location.is_users]
    libraries = [at.variables for at in positions if at.owner is Owner.LIBRARY]
    return [
        [pair for space in spaces for pair in list(space.items()) if _is_chosen_name(pair[0])]
        for spaces in (users, libraries)
    ]


def _is_chosen_name(name: str) -> bool:
    """Whether a person chose the name. IPython keeps old results under such as `_` and `_3`."""
    return bool(name.strip("_0123456789")) and not name.startswith("__")


def _inside(value: object, most: int) -> list[Member]:
    return [] if is_a(value, *_NOT_ENTERED) else members(value, most)
