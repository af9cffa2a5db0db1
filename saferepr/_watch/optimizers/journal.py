"""What the host's side of an optimizer was before each change that the device has yet to reach."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from saferepr._base import _torch
from saferepr._base.hooking.side_table import SideTable
from saferepr._watch.device.interface import Device, Lane
from saferepr._watch.recorder.notes import is_plain_type
from saferepr._watch.recorder.stack import NotedStack

# Each change takes places in the device's queue, so more pile up only if marks never land.
_MOST_WAITING = 1024
_MOST_SETTINGS, _DEEPEST, FEW = 128, 2, 32

Settings = dict[str, Any]


class Milestone(NamedTuple):
    """A place in the work of a stream on each of some devices: its lane, and its mark."""

    marks: dict[Device, tuple[Lane, int]]

    @classmethod
    def queued_on(cls, devices: Iterable[Device]) -> Milestone | None:
        marks = {}
        for device in devices:
            if (lane := device.lane({threading.get_ident()})) is None:
                return None
            try:
                if lane.enter(()) is None:
                    return None
            finally:
                lane.leave()
            marks[device] = lane, lane.issued
        return cls(marks) if marks else None

    @property
    def is_passed(self) -> bool:
        """Whether every device has passed it. They need not all stop at the same point."""
        return all(lane.reached() >= mark for lane, mark in self.marks.values())

    @property
    def is_passed_by_any(self) -> bool:
        return any(lane.reached() >= mark for lane, mark in self.marks.values())

    @property
    def streams(self) -> set[int]:
        return {lane.stream for lane, _ in self.marks.values()}


class Number(NamedTuple):
    """A tensor of one element on the CPU, such as Adam's `step`, which changes in place."""

    raw: bytes  # Reading these takes no call that a profiler or a mode of the user's would see.
    dtype: torch.dtype
    shape: tuple[int, ...]


_NOT_DATA = object()


def frozen(settings: dict[Any, Any], longest: int = FEW) -> Settings:
    """A copy of the plain data in a dict. What is left out could keep the user's objects alive.

    A list may have `longest` items.
    """
    return {
        key: copy
        for key, value in list(islice(dict.items(settings), _MOST_SETTINGS))
        if type(key) is str and (copy := _frozen(value, longest, _DEEPEST)) is not _NOT_DATA
    }


def _frozen(value: Any, longest: int, depth: int) -> object:
    if (cls := type(value)) is torch.Tensor:
        is_number = value.is_cpu and value.numel() == 1 and value.layout is torch.strided
        if not (is_number and (address := _torch.address_of(value))):
            return _NOT_DATA
        return Number(ctypes.string_at(address, value.itemsize), value.dtype, value.shape)
    if (cls is list or cls is tuple) and depth and len(value) <= longest:
        items = [_frozen(item, FEW, depth - 1) for item in value]
        return _NOT_DATA if any(item is _NOT_DATA for item in items) else cls(items)
    return value if cls is float or cls is str or is_plain_type(cls) else _NOT_DATA


def thawed(value: Any) -> Any:
    if isinstance(value, Number):
        return torch.frombuffer(bytearray(value.raw), dtype=value.dtype).view(value.shape).clone()
    return type(value)(map(thawed, value)) if type(value) in (list, tuple) else value


@dataclass(eq=False)
class HostChange:
    began: Milestone
    groups: list[Settings]  # Like all else here, they are as they were before it.


@dataclass(eq=False)
class OptimizerStep(HostChange):
    """A step of the optimizer. It ends where the next change begins, if it raised an error."""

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


class Journals(SideTable[Optimizer, Journal]):
    """The journal of each optimizer that is alive."""
