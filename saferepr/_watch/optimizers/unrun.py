"""Takes back, in copies, the steps that the host counted and the device never finished."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from saferepr._base.state import session
from saferepr._watch.device import devices
from saferepr._watch.optimizers.hooks import unwrapped
from saferepr._watch.optimizers.journal import (
    HostChange,
    Journals,
    Number,
    OptimizerStep,
    SchedulerChange,
    Settings,
    thawed,
)

_NO_STEPS = Number(bytes(4), torch.float32, ())


@dataclass(frozen=True)
class Unrun:
    optimizer: Optimizer
    last_finished: OptimizerStep | None
    changes: list[HostChange]

    @classmethod
    def of(cls, optimizer: Optimizer) -> Unrun:
        optimizer = unwrapped(optimizer)
        journal = session.part(Journals).get(optimizer)
        return cls(optimizer, *journal.split()) if journal else cls(optimizer, None, [])

    @property
    def steps(self) -> list[OptimizerStep]:
        return [change for change in self.changes if isinstance(change, OptimizerStep)]

    def state_of(self, parameter: torch.Tensor) -> Settings | None:
        """A parameter's state at the fault, or None if only a step that never ran gave it any."""
        state: Settings = self.optimizer.state.get(parameter, {})
        # A parameter on the CPU has had every step.
        if parameter.is_cpu or type(state) is not dict or not (steps := self.steps):
            return state
        if (numbers := steps[0].numbers.get(id(parameter))) is None:
            return None
        return state | {key: thawed(number) for key, number in numbers.items()}

    def state_dict(self) -> dict[str, Any]:
        saved = self.optimizer.state_dict()
        groups, states = saved["param_groups"], saved["state"]
        for group, packed in zip(self.optimizer.param_groups, groups, strict=True):
            for parameter, index in zip(group["params"], packed["params"], strict=True):
                if states.pop(index, None) and (state := self.state_of(parameter)):
                    states[index] = state
        for packed, earlier in zip(
            groups, self.changes[0].groups if self.changes else [], strict=False
        ):
            packed.update({key: thawed(value) for key, value in earlier.items()})
        return saved


def scheduler_as_it_was(scheduler: LRScheduler) -> LRScheduler:
    earlier = copy.copy(scheduler)
    for change in Unrun.of(scheduler.optimizer).changes:
        if isinstance(change, SchedulerChange) and change.scheduler() is scheduler:
            vars(earlier).update({name: thawed(each) for name, each in change.attributes.items()})
            break
    if parts := vars(earlier).get("_schedulers"):
        vars(earlier)["_schedulers"] = [scheduler_as_it_was(part) for part in parts]
    return earlier


def true_counts() -> dict[int, float]:
    """What each tensor such as Adam's `step` held at the fault, by its id, if it has run ahead."""
    counts: dict[int, float] = {}
    for optimizer in list(session.part(Journals)):
        steps = Unrun.of(optimizer).steps
        if not steps or not devices.any_known_dead():
            continue
        for parameter, state in optimizer.state.items():
            if type(state) is dict and not parameter.is_cpu:
                # A state that did not exist then has counted no step.
                numbers = steps[0].numbers.get(id(parameter), {"step": _NO_STEPS})
                counts |= {
                    id(state[key]): thawed(number).item()
                    for key, number in numbers.items()
                    if isinstance(number, Number) and key in state
                }
    return counts
