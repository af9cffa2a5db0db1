"""What is noted of a watched call, which may turn out to be the culprit."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch

from saferepr._base import _torch
from saferepr._base.views import View
from saferepr._watch.device.interface import Device
from saferepr._watch.operators.table import Operator
from saferepr._watch.recorder.kernel import Kernel, KernelKind
from saferepr._watch.recorder.notes import Container, Held, Holder, Noter
from saferepr._watch.recorder.slots import VariableReader
from saferepr._watch.recorder.stack import NotedStack, StackNoter

# A thousand calls may be waiting for the device, each with such a copy.
_LARGEST_COPY = 64 << 10


class Launch(NamedTuple):
    """A watched call as it arrives, with its live arguments."""

    operator: Operator
    device: Device
    args: tuple[object, ...]
    kwargs: dict[str, object]
    caller: FrameType | None  # Autograd's threads have none.

    @property
    def arguments(self) -> dict[str, object]:
        return self.operator.bind(self.args, self.kwargs)

    def checked_operands(self) -> Iterator[torch.Tensor]:
        for place in self.operator.checked:
            name = self.operator.names[place]
            operand = self.args[place] if place < len(self.args) else self.kwargs.get(name)
            for tensor in operand if type(operand) is list else (operand,):
                if isinstance(tensor, torch.Tensor):
                    yield tensor


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: torch.dtype | None


@dataclass(slots=True, eq=False)
class Noted:
    """Any call that has marks, as notes."""

    device: Device
    stack: NotedStack
    modes: Modes
    backward: bool


@dataclass(slots=True, eq=False)
class Call(Noted):
    """A call of an operator that has a rule."""

    operator: Operator
    args: list[object]
    kwargs: dict[str, object]


@dataclass(slots=True, eq=False)
class KernelCall(Noted):
    kernel: Kernel
    arguments: dict[str, object]
    thread: int


class CallNoter:
    """Makes the notes of a call. Use it with torch functions disabled."""

    def __init__(self, holding: bool = False) -> None:
        """Unless it is `holding`, a note keeps no device tensor, frame or module alive."""
        self._holding, self._noter = holding, Holder() if holding else Noter()
        self._stacks = StackNoter(self._noter, holds_globals=holding)

    def note(self, launch: Launch) -> Call:
        backward = _torch.backward_task() >= 0
        copies = {} if self._holding or backward else _copies_of_cpu_operands(launch)
        args = [self._note_argument(value, copies) for value in launch.args]
        kwargs = {name: self._note_argument(value, copies) for name, value in launch.kwargs.items()}
        stack = self._stacks.note(launch.caller, backward)
        modes = Modes(True, False, None) if backward and not launch.caller else _modes(launch)
        return Call(launch.device, stack, modes, backward, launch.operator, args, kwargs)

    def note_kernel(
        self, kernel: Kernel, device: Device, arguments: dict[str, object], caller: FrameType | None
    ) -> KernelCall:
        backward = _torch.backward_task() >= 0
        notes = {name: self._noter.note(value) for name, value in arguments.items()}
        autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
        # Compiled code runs with gradients off, whatever its caller had.
        grad = torch.is_grad_enabled() or kernel.kind is KernelKind.COMPILED
        modes = Modes(grad, torch.is_inference_mode_enabled(), autocast)
        stack = self._stacks.note(caller, backward)
        return KernelCall(device, stack, modes, backward, kernel, notes, threading.get_ident())

    def _note_argument(self, value: object, copies: dict[int, Held]) -> object:
        if copies and type(value) is list:
            return Container(list, None, [self._note_argument(item, copies) for item in value])
        return copies.get(id(value)) or self._noter.note(value)


def _copies_of_cpu_operands(launch: Launch) -> dict[int, Held]:
    """Copies by id, since the CPU's memory does not freeze. A large one is made only if bad."""
    on_cpu = [t for t in launch.checked_operands() if t.is_cpu and t.layout == torch.strided]
    kept = [tensor for tensor in on_cpu if tensor.nbytes <= _LARGEST_COPY]
    if len(kept) < len(on_cpu):
        requirements = launch.operator.requirements(launch.arguments)
        kept += [r.tensor for r in requirements if r.tensor.is_cpu and r.bad(r.tensor).any()]
    return {id(tensor): Held(tensor.detach().clone()) for tensor in kept}


def _modes(launch: Launch) -> Modes:
    try:
        in_autocast = torch.autocast_increment_nesting() > 1
    finally:
        torch.autocast_decrement_nesting()
    autocast = _autocast_dtype(launch) if in_autocast else None
    return Modes(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)


def _autocast_dtype(launch: Launch) -> torch.dtype | None:
    dtype = torch.get_autocast_dtype("cuda")
    if torch.is_autocast_enabled("cuda"):
        return dtype
    # Autocast turns itself off inside its own operators. Their caller's tensors tell if it was on.
    if launch.operator.has_autocast and (caller := launch.caller):
        values: list[Any] = VariableReader.of_function(caller.f_code).read(caller)
        for value in values:
            view = View.of_noted(value) if issubclass(type(value), torch.Tensor) else None
            if view and view.dtype == dtype:
                return dtype
    return None
