"""What is noted of a watched call that may be the culprit."""

from __future__ import annotations

from types import FrameType
from typing import Any

import torch

from saferepr._device.interface import Device, Pages, Witness
from saferepr._record.saferepr_notes import Held, hold_all, note_all
from saferepr._record.saferepr_slots import reader_of
from saferepr._record.saferepr_stack import NotedStack, note_backward, note_stack
from saferepr._record.table import Operator

# Last come the caller, which autograd's threads lack, and autograd's task, or -1 outside backward.
Launch = tuple[Operator, Device, tuple[Any, ...], dict[str, Any], FrameType | None, int]


class Call:
    """A watched call, as notes. It keeps no device tensor, frame or module alive, but with `hold`.

    Take the notes with torch functions disabled.
    """

    __slots__ = (
        *("args", "backward", "device", "ended", "kwargs", "mark"),
        *("modes", "operator", "stack", "started", "witnesses"),
    )
    stack: NotedStack
    modes: tuple[bool, bool, torch.dtype | None]  # grad, inference, autocast
    witnesses: list[Witness]
    mark: int  # the opening one
    started: int  # nanoseconds
    ended: int

    def __init__(self, launch: Launch, pages: Pages, hold: bool = False) -> None:
        operator, device, args, kwargs, _, task = launch
        note = hold_all if hold else note_all
        self.operator, self.device, self.backward = operator, device, task >= 0
        self.args = note(args, pages)
        self.kwargs = kwargs and dict(zip(kwargs, note(kwargs.values(), pages), strict=True))
        for place in operator.checked if task < 0 else ():
            if place < len(args):
                _copy_from_cpu(args, self.args, place)
            elif (name := operator.names[place]) in kwargs:
                _copy_from_cpu(kwargs, self.kwargs, name)

    def note_context(self, launch: Launch, pages: Pages, hold: bool = False) -> None:
        caller, task = launch[4:]
        if caller is None and self.backward:
            self.stack, self.modes = note_backward(task, pages, hold), (True, False, None)
            return
        self.stack = note_stack(caller, pages, hold)
        if self.backward:  # a hook, or a checkpoint that runs again
            self.stack = self.stack + note_backward(task, pages, hold)
        in_autocast = torch.autocast_increment_nesting() > 1
        torch.autocast_decrement_nesting()
        autocast = _autocast_dtype(self.operator, caller) if in_autocast else None
        self.modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast


def refused_call(launch: Launch) -> Call:
    """A call that is not launched. It holds the objects themselves, for the error to come."""
    call = Call(launch, Pages(), hold=True)
    call.note_context(launch, Pages(), hold=True)
    return call


def _copy_from_cpu(values: Any, notes: Any, place: int | str) -> None:
    """The CPU's memory does not freeze at a fault."""
    note = notes[place]
    if type(note) is list:
        for inner in range(len(note[2])):
            _copy_from_cpu(values[place], note[2], inner)
    elif type(note) is tuple and note[0] and values[place].is_cpu:
        notes[place] = Held(values[place].detach().clone())


def _autocast_dtype(operator: Operator, caller: FrameType | None) -> torch.dtype | None:
    dtype = torch.get_autocast_dtype("cuda")
    if torch.is_autocast_enabled("cuda"):
        return dtype
    # Autocast turns itself off inside its own operators. Their caller's tensors tell if it was on.
    if operator.has_autocast and caller:
        for value in reader_of(caller.f_code)[1](caller):
            if isinstance(value, torch.Tensor) and value.dtype == dtype:
                return dtype
    return None
