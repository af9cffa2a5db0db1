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
from torch.utils.hooks import RemovableHandle

from saferepr._base import _torch
from saferepr._base.contain import contained
from saferepr._base.hooking.patches import Patches
from saferepr._base.hooking.untraced import untraced
from saferepr._base.private_names import STEPS, private
from saferepr._base.state import session
from saferepr._base.views import device_of
from saferepr._base.walking import attributes_of, is_a, items_of, pairs_of
from saferepr._watch.device.devices import Devices
from saferepr._watch.optimizers.journal import (
    FEW,
    Journal,
    Journals,
    Milestone,
    OptimizerStep,
    SchedulerChange,
    Settings,
    frozen,
)
from saferepr._watch.recorder.notes import Noter
from saferepr._watch.recorder.stack import StackNoter

_LISTS_OF_PARAMETERS = ("params", "param_names")

_patches = Patches()
_handles: list[RemovableHandle] = []


class _Stacks(StackNoter):
    def __init__(self) -> None:
        super().__init__(Noter())


def start() -> None:
    """Start for good, since a step on another thread may be iterating over the hooks."""
    if not _handles:
        for hook in (_before_step, _after_step, _set_attribute):
            _torch.hide_from_dynamo(hook)
        for when, hook in (("pre", _before_step), ("post", _after_step)):
            register = private(f"torch.optim.optimizer:register_optimizer_step_{when}_hook")
            _handles.append(register(hook))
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
    if not torch.compiler.is_compiling():
        untraced(_before_scheduler_changes, scheduler)
    super(LRScheduler, scheduler).__setattr__(name, value)


def _before_scheduler_changes(scheduler: LRScheduler) -> None:
    if "last_epoch" in (attributes := attributes_of(scheduler)):
        _noting(_note_scheduler, attributes.get("optimizer"), scheduler)


def _noting(note: Callable[..., None], optimizer: Any, *details: object) -> None:
    with contained(STEPS.title), _torch.NoTorchFunction():
        if not (session.settings.watches and is_a(optimizer, Optimizer)):
            return
        optimizer = unwrapped(optimizer)
        if milestone := _milestone_for(optimizer):
            journals = session.part(Journals)
            journal = journals.get(optimizer) or journals.add(optimizer, Journal())
            note(journal, milestone, optimizer, *details)


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """The real optimizer, to which Accelerate's and Lightning's only pass calls on."""
    own = attributes_of(optimizer)
    inner = next((value for value in own.values() if is_a(value, Optimizer)), None)
    if inner is None or inner is optimizer:
        return optimizer
    groups = attributes_of(inner).get("param_groups")
    return unwrapped(inner) if own.get("param_groups", groups) is groups else optimizer


def _groups_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    groups = items_of(attributes_of(optimizer).get("param_groups")) or []
    return [group for group in groups if is_a(group, dict)]


def _milestone_for(optimizer: Optimizer) -> Milestone | None:
    listed = (items_of(dict.get(group, "params")) or () for group in _groups_of(optimizer))
    names = {device_of(each) for parameters in listed for each in parameters}
    known = session.part(Devices).known
    return Milestone.queued_on(known[name] for name in names if name in known)


def _settings_of(optimizer: Optimizer) -> list[Settings]:
    return [
        frozen({key: value for key, value in dict.items(group) if key not in _LISTS_OF_PARAMETERS})
        for group in _groups_of(optimizer)
    ]


def _note_step(
    journal: Journal, began: Milestone, optimizer: Optimizer, has_closure: bool, caller: FrameType
) -> None:
    states = pairs_of(attributes_of(optimizer).get("state")) or []
    numbers = {id(key): frozen(state) for key, state in states if type(state) is dict and state}
    stack = session.part(_Stacks).note(caller, False) if session.settings.checkpoint else None
    journal.add(OptimizerStep(began, _settings_of(optimizer), numbers, has_closure, stack))


def _note_end(journal: Journal, ended: Milestone, optimizer: Optimizer) -> None:
    """End the latest step that is open, since a subclass's step may hold its parent's."""
    for change in reversed(journal.changes):
        if isinstance(change, OptimizerStep) and change.ended is None:
            change.ended = ended
            return


def _note_scheduler(
    journal: Journal, began: Milestone, optimizer: Optimizer, scheduler: LRScheduler
) -> None:
    settings = _settings_of(optimizer)
    attributes = frozen(attributes_of(scheduler), longest=len(settings) + FEW)
    journal.add(SchedulerChange(began, settings, weakref.ref(scheduler), attributes))
