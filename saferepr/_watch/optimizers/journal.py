"""What the host's side of an optimizer was before each change that the device has yet to reach."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from saferepr._watch.device.interface import Device, Lane
from saferepr._watch.recorder.stack import NotedStack

# Each change takes places in the device's queue, so more pile up only if marks never land.
_MOST_WAITING = 1024

Settings = dict[str, Any]


class Milestone(NamedTuple):
    """A place in the work of a stream."""

    device: Device
    lane: Lane
    mark: int

    @classmethod
    def queued_on(cls, device: Device) -> Milestone | None:
        if (lane := device.lane({threading.get_ident()})) is None:
            return None
        try:
            is_marked = lane.enter(()) is not None
        finally:
            lane.leave()
        return cls(device, lane, lane.issued) if is_marked else None

    @property
    def is_passed(self) -> bool:
        return self.lane.reached() >= self.mark


class Number(NamedTuple):
    """A tensor of one element on the CPU, such as Adam's `step`, which changes in place."""

    value: float
    dtype: torch.dtype
    shape: torch.Size


def frozen(value: object) -> object:
    if isinstance(value, torch.Tensor) and value.is_cpu and value.numel() == 1:
        return Number(value.item(), value.dtype, value.shape)
    return value[:] if type(value) is list else value


def thawed(value: object) -> object:
    if isinstance(value, Number):
        return torch.full(value.shape, value.value, dtype=value.dtype, device="cpu")
    return value


@dataclass(eq=False)
class HostChange:
    began: Milestone
    groups: list[Settings]  # Like all else here, they are as they were before it.


@dataclass(eq=False)
class OptimizerStep(HostChange):
    """The optimizer's own. It ends where the next change begins, if it raised an error."""

    numbers: dict[int, Settings]  # These are of each parameter's state, by the parameter's id.
    has_closure: bool
    stack: NotedStack | None
    ended: Milestone | None = None


@dataclass(eq=False)
class SchedulerChange(HostChange):
    scheduler: weakref.ref[object]
    attributes: Settings


@dataclass(eq=False)
class Journal:
    changes: deque[HostChange] = field(default_factory=deque)
    last_finished: OptimizerStep | None = None

    def add(self, change: HostChange) -> None:
        while self.changes and _has_run(self.changes[0], self._after_first(change)):
            if isinstance(oldest := self.changes.popleft(), OptimizerStep):
                self.last_finished = oldest
        if len(self.changes) < _MOST_WAITING:
            self.changes.append(change)

    def _after_first(self, coming: HostChange) -> HostChange:
        return self.changes[1] if len(self.changes) > 1 else coming

    def split(self) -> tuple[OptimizerStep | None, list[HostChange]]:
        """The last step that the device has finished, and all changes that it has not."""
        changes, last = list(self.changes), self.last_finished
        while changes and _has_run(changes[0], changes[1] if changes[1:] else None):
            if isinstance(oldest := changes.pop(0), OptimizerStep):
                last = oldest
        return last, changes


def _has_run(change: HostChange, following: HostChange | None) -> bool:
    if not isinstance(change, OptimizerStep):
        return change.began.is_passed
    end = change.ended or (following.began if following else None)
    return end is not None and end.is_passed


class Journals(weakref.WeakKeyDictionary[Optimizer, Journal]):
    """They keep no optimizer alive, and no memory of a device."""
