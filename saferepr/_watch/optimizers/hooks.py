"""Puts marks around each step of an optimizer, and notes what the step changes on the host."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from saferepr._base import _torch
from saferepr._base.contain import contained
from saferepr._base.hooking.patches import Patches
from saferepr._base.hooking.untraced import untraced
from saferepr._base.state import session
from saferepr._watch.device.devices import Devices
from saferepr._watch.optimizers.journal import (
    Journal,
    Journals,
    Milestone,
    Number,
    OptimizerStep,
    SchedulerChange,
    Settings,
    frozen,
)
from saferepr._watch.recorder.notes import Noter
from saferepr._watch.recorder.stack import StackNoter

STEPS = "following the optimizer's steps"

_patches = Patches()
_handles: list[RemovableHandle] = []


class _Stacks(StackNoter):
    def __init__(self) -> None:
        super().__init__(Noter())


def start() -> None:
    """The hooks are never removed, since a step on another thread may be iterating over them."""
    if not _handles:
        for hook in (_before_step, _after_step, _set_attribute):
            _torch.hide_from_dynamo(hook)
        _handles.append(register_optimizer_step_pre_hook(_before_step))
        _handles.append(register_optimizer_step_post_hook(_after_step))
    if session.settings.checkpoint:
        # Schedulers have no hooks, and many replace `step`. All of them set their attributes.
        _patches.set(LRScheduler, "__setattr__", _set_attribute)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
        untraced(_noting, _note_step, optimizer, has_closure, sys._getframe(1))


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if not torch.compiler.is_compiling():
        untraced(_noting, _note_end, optimizer)


def _set_attribute(scheduler: LRScheduler, name: str, value: object) -> None:
    if not torch.compiler.is_compiling() and "last_epoch" in vars(scheduler):
        untraced(_noting, _note_scheduler, vars(scheduler).get("optimizer"), scheduler)
    super(LRScheduler, scheduler).__setattr__(name, value)


def _noting(note: Callable[..., None], optimizer: object, *details: object) -> None:
    with contained(STEPS), _torch.NoTorchFunction():
        if not (session.settings.watches and isinstance(optimizer, Optimizer)):
            return
        optimizer = unwrapped(optimizer)
        if milestone := _milestone_for(optimizer):
            journal = session.part(Journals).setdefault(optimizer, Journal())
            note(journal, milestone, optimizer, *details)


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Accelerate's and Lightning's optimizers only pass calls on to the real one."""
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    is_proxy = inner and inner[0].param_groups is optimizer.param_groups
    return unwrapped(inner[0]) if is_proxy else optimizer


def _milestone_for(optimizer: Optimizer) -> Milestone | None:
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    name = next((each.device for each in parameters if not each.is_cpu), None)
    device = session.part(Devices).known.get(name) if name else None
    return Milestone.queued_on(device) if device else None


def _groups_of(optimizer: Optimizer) -> list[Settings]:
    return [
        {key: frozen(value) for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]


def _numbers_in(state: Settings) -> Settings:
    kept = ((key, frozen(value)) for key, value in state.items())
    return {key: value for key, value in kept if isinstance(value, (int, float, Number))}


def _note_step(
    journal: Journal, began: Milestone, optimizer: Optimizer, has_closure: bool, caller: FrameType
) -> None:
    states = optimizer.state.items()
    numbers = {
        id(key): _numbers_in(state) for key, state in states if type(state) is dict and state
    }
    stack = session.part(_Stacks).note(caller, False) if session.settings.checkpoint else None
    journal.add(OptimizerStep(began, _groups_of(optimizer), numbers, has_closure, stack))


def _note_end(journal: Journal, ended: Milestone, optimizer: Optimizer) -> None:
    """A subclass's step may hold its parent's, so the latest that is open is the one that ends."""
    for change in reversed(journal.changes):
        if isinstance(change, OptimizerStep) and change.ended is None:
            change.ended = ended
            return


def _note_scheduler(
    journal: Journal, began: Milestone, optimizer: Optimizer, scheduler: LRScheduler
) -> None:
    attributes = {n: frozen(value) for n, value in vars(scheduler).items() if n != "optimizer"}
    journal.add(SchedulerChange(began, _groups_of(optimizer), weakref.ref(scheduler), attributes))
