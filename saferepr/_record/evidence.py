"""What the marks prove about a fault: where the device stopped, and which call stopped it."""

from __future__ import annotations

import functools
import os
import threading
import time
from dataclasses import dataclass

import torch

from saferepr._device import devices
from saferepr._device.history import now_us
from saferepr._device.interface import Device, UnreadableError
from saferepr._record.progress import is_behind, progress_of
from saferepr._record.recall import arguments_of, scopes_of
from saferepr._record.requirements import Breach
from saferepr._record.saferepr_call import Call
from saferepr._record.views import View, plain_torch

_DISTRUSTED = "rescued bytes differ from a copy made before the fault, so none are trusted"


@dataclass(frozen=True)
class Culprit:
    call: Call
    breach: Breach

    @property
    def in_graph(self) -> bool:
        return any(scope.location.in_graph for scope in scopes_of(self.call))


class Evidence:
    """Gathered once the error has surfaced, when no mark can land any more."""

    def __init__(self, dead: list[Device]) -> None:
        self.devices = dead
        self.noticed_us = now_us()
        self.left, entered, unreached = progress_of(dead)
        self.entered = [call for _, call in entered]
        self.unreached = [call for _, call in unreached]
        self.unreadable: dict[Call, str] = {}
        self._distrusted = False
        self._passed: dict[tuple[torch.device, int], int] = {}
        self._stopped: dict[tuple[torch.device, int], int] = {}
        for left in self.left:
            self._pass((left.device.name, left.lane.stream), left.ended)
        for lane, call in entered:
            self._pass((call.device.name, lane.stream), call.started)
        for lane, call in unreached:
            self._stopped.setdefault((call.device.name, lane.stream), call.started // 1000)
        self.culprit = next(filter(None, map(self._convict, self.entered)), None)
        self.written = _written_by(self.entered)

    def _pass(self, stream: tuple[torch.device, int], time_ns: int) -> None:
        self._passed[stream] = max(time_ns // 1000, self._passed.get(stream, 0))

    def passed_us(self, device: Device, stream: int | None) -> int:
        """All that the stream was given before this time has run."""
        if stream is None:
            return 0
        return max(self._passed.get((device.name, stream), 0), device.passed_unwatched(stream))

    def stopped_us(self, device: Device, stream: int | None) -> int:
        """Nothing that the stream was given from this time on has run."""
        if self.culprit:
            return self.culprit.call.started // 1000
        return self._stopped.get((device.name, stream or 0), self.noticed_us)

    def rescue(self, device: Device, address: int, into: memoryview) -> None:
        if self._distrusted:
            raise UnreadableError(_DISTRUSTED)
        device.rescue(address, into)

    def witness_of(self, view: View, call: Call | None = None) -> memoryview | None:
        """The bytes of `view` as they were copied ahead of `call`, by default the culprit."""
        call = call or (self.culprit.call if self.culprit else None)
        witnesses = call.witnesses if call and call.device.name == view.device else ()
        for address, size, memory, offset in witnesses:
            if 0 <= (start := view.address - address) <= size - view.span:
                return memory[offset + start :][: view.span]
        return None

    def _convict(self, call: Call) -> Culprit | None:
        """A fault stops innocent streams in mid-call too: only a broken rule tells them apart."""
        load = functools.partial(self._operand, call)
        for noted in call.operator.requirements(arguments_of(call)):
            try:
                requirement, values = noted.with_values(load), load(noted.tensor)
            except UnreadableError as error:
                self.unreadable[call] = str(error)
                continue
            if breach := requirement.breach(values):
                return Culprit(call, breach)
        return None

    def _operand(self, call: Call, operand: View | torch.Tensor) -> torch.Tensor:
        if isinstance(operand, torch.Tensor):
            return operand
        if operand.device != call.device.name or not operand.address:
            raise UnreadableError("it is not in this device's memory")
        witness = self.witness_of(operand, call)
        if witness is None:
            return operand.load(functools.partial(self.rescue, call.device))
        if not any(map(operand.overlaps, _written_by([call]))):
            self._compare(call.device, operand.address, witness)
        return operand.load(reading(witness, operand.address))

    def _compare(self, device: Device, address: int, witness: memoryview) -> None:
        try:
            self.rescue(device, address, rescued := memoryview(bytearray(len(witness))))
        except UnreadableError:
            return
        self._distrusted = rescued.tobytes() != witness.tobytes()


def reading(witness: memoryview, base: int) -> functools.partial[None]:
    return functools.partial(_read_witness, witness, base)


def _read_witness(witness: memoryview, base: int, address: int, into: memoryview) -> None:
    into[:] = witness[address - base : address - base + len(into)]


def _written_by(calls: list[Call]) -> list[View]:
    written = [arguments_of(call).get(name) for call in calls for name in call.operator.written]
    return [view for view in written if isinstance(view, View)]


_evidence: Evidence | None = None
_lock = threading.RLock()


def gather(wait: float = 0.0) -> Evidence | None:
    """The evidence of this process's fault, if it has had one."""
    global _evidence
    deadline = time.monotonic() + wait
    # The probe asks only the default stream. Marks tell whether the others have caught up.
    while not (dead := devices.dead(max(0.0, deadline - time.monotonic()))):
        if not is_behind() or time.monotonic() >= deadline:
            return None
        time.sleep(0.005)
    with _lock, plain_torch(keep_grad_mode=True):
        if _evidence is None or _evidence.devices != dead:
            _evidence = Evidence(dead)
        return _evidence


def _forget() -> None:
    global _evidence, _lock
    _evidence, _lock = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
