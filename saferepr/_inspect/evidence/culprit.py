"""What the marks prove about a fault: where the device stopped, and which call stopped it."""

from __future__ import annotations

import functools
import threading
import time
from dataclasses import dataclass

import torch

from saferepr._base.state import session
from saferepr._base.views import Read, View, plain_torch
from saferepr._inspect.evidence.compiled import GraphInputs, inquire
from saferepr._inspect.evidence.progress import is_behind, progress_of
from saferepr._inspect.evidence.recall import arguments_of, scopes_of, views_noted_by
from saferepr._watch.device import devices
from saferepr._watch.device.interface import Device, Span, UnreadableError, Witness
from saferepr._watch.inductor.lookups import Lookup
from saferepr._watch.operators.requirements import Breach
from saferepr._watch.recorder.call import Call, KernelCall
from saferepr._watch.recorder.interface import MarkedCall
from saferepr._watch.recorder.kernel import KernelKind

_DISTRUSTED = "rescued bytes differ from a copy made before the fault, so none are trusted"


@dataclass(frozen=True, eq=False)
class Culprit:
    call: Call
    breach: Breach
    graph: KernelCall | None = None  # Its operands were computed again from this call's inputs.

    @property
    def in_graph(self) -> bool:
        scopes = scopes_of(self.call)
        return self.graph is not None or any(scope.location.in_graph for scope in scopes)


class Evidence:
    """What the marks show once the error has surfaced, when no more of them can land."""

    def __init__(self, dead: list[Device]) -> None:
        self.devices, self.progress = dead, progress_of(dead)
        self.written = [view for m in self.progress.entered for view in _written_by(m.call)]
        self.culprit: Culprit | None = None
        self.culprits_marks: MarkedCall | None = None
        self.kernel_call: KernelCall | None = None  # Without a culprit, the device stopped in this.
        self.doubts: dict[Lookup, str] = {}
        self.unreadable: dict[MarkedCall, str] = {}
        self._noticed = {device: device.prepare_rescue() for device in dead}
        self._distrusted = False
        for marked in self.progress.entered:
            marked.call.device.keep([Span(v.address, v.span) for v in views_noted_by(marked.call)])
        self.look_for_culprit()

    def look_for_culprit(self) -> None:
        """Find the culprit. While an operand is unreadable, a later try may do better."""
        for marked in self.progress.entered:
            if not self.culprit and (culprit := self._convict(marked)):
                self.culprits_marks, self.culprit, self.kernel_call = marked, culprit, None
        if not self.culprits_marks and not self.unreadable:
            self._look_in_kernels()

    @property
    def is_assert(self) -> bool:
        return all(device.has_asserted for device in self.devices)

    def _look_in_kernels(self) -> None:
        """Find the kernel at fault. With no rule to tell, only one stream may be in mid-call."""
        entered = self.progress.entered
        calls = {m: m.call for m in entered if isinstance(m.call, KernelCall)}
        streams = {(marked.call.device, marked.stream) for marked in entered}
        if len(streams) != 1 or len({call.thread for call in calls.values()}) != 1:
            return
        graphs = [m for m, call in calls.items() if call.kernel.kind is KernelKind.COMPILED]
        inner = [m for m, call in calls.items() if call.kernel.kind is not KernelKind.CUDA_GRAPH]
        # Inductor replays its own CUDA graphs, which say less than its text does.
        self.culprits_marks = marked = (inner if graphs else [*calls])[-1]
        self.kernel_call = call = calls[marked]
        if (compiled := call.kernel.compiled) and self.is_assert:
            rescue = functools.partial(self.rescue, call.device)
            found = inquire(GraphInputs(marked, call, compiled, self._witness_reader, rescue))
            self.doubts = found.doubts
            if found.call and found.breach:
                self.culprit, self.kernel_call = Culprit(found.call, found.breach, call), None

    def _witness_reader(self, view: View) -> Read | None:
        return reading(witness) if (witness := self.witness_of(view)) else None

    def passed(self, device: Device, stream: int) -> int | None:
        """The latest moment before which all that the stream was given has run."""
        moments = [
            *(marked.ended for marked in _on(device, stream, self.progress.left)),
            *(marked.started for marked in _on(device, stream, self.progress.left)),
            *(marked.started for marked in _on(device, stream, self.progress.entered)),
            device.passed_unwatched(stream),
        ]
        latest = max((moment for moment in moments if moment is not None), default=None)
        return None if latest is None else device.vouched_for(latest)

    def stopped(self, device: Device, stream: int) -> int | None:
        """The earliest moment from which nothing that the stream was given has run.

        Another stream than the culprit's may have run on, until the fault stopped it too.
        """
        guilty = [self.culprits_marks] if self.culprits_marks else []
        behind = _on(device, stream, guilty) or _on(device, stream, self.progress.unreached)
        if not behind:
            return self._noticed.get(device)
        # Part of a kernel's call may have run.
        is_partial = behind[0].is_entered and isinstance(behind[0].call, KernelCall)
        return behind[0].ended if is_partial else behind[0].started

    def has_noted(self, view: View) -> bool:
        """Whether the culprit's call noted that very memory, which had then been filled."""
        noted = views_noted_by(self.culprits_marks.call) if self.culprits_marks else []
        return any(each.address == view.address and each.span >= view.span for each in noted)

    def may_be_stale(self, device: Device, address: int) -> bool:
        """Whether a graph's replay that never ran was to fill it anew."""
        stopped = (marked.call for marked in (*self.progress.entered, *self.progress.unreached))
        kinds = {call.kernel.kind for call in stopped if isinstance(call, KernelCall)}
        return KernelKind.CUDA_GRAPH in kinds and device.is_in_private_pool(address)

    def rescue(self, device: Device, address: int, into: memoryview) -> None:
        if self._distrusted:
            raise UnreadableError(_DISTRUSTED)
        device.rescue(address, into)

    def witness_of(self, view: View, marked: MarkedCall | None = None) -> Witness | None:
        """The bytes of `view` as they were copied ahead of a call, by default the culprit."""
        marked = marked or self.culprits_marks
        for witness in (
            marked.witnesses if marked and marked.call.device.name == view.device else ()
        ):
            if 0 <= (start := view.address - witness.address) <= len(witness.data) - view.span:
                return Witness(view.address, witness.data[start : start + view.span])
        return None

    def _convict(self, marked: MarkedCall) -> Culprit | None:
        """The call as a culprit, if it breaks its rule: a fault stops innocent streams too."""
        call, load = marked.call, functools.partial(self._operand, marked)
        if not isinstance(call, Call):
            return None
        self.unreadable.pop(marked, None)
        for noted in call.operator.requirements(arguments_of(call)):
            if isinstance(noted.tensor, View) and noted.tensor.device.type == "cpu":
                continue  # It would have been copied if it had been bad.
            try:
                requirement, values = noted.with_values(load), load(noted.tensor)
            except UnreadableError as error:
                self.unreadable[marked] = str(error)
                continue
            if breach := requirement.breach(values):
                return Culprit(call, breach)
        return None

    def _operand(self, marked: MarkedCall, operand: View | torch.Tensor) -> torch.Tensor:
        device = marked.call.device
        if isinstance(operand, torch.Tensor):
            return operand
        if operand.device != device.name or not operand.address:
            raise UnreadableError("it is not in this device's memory")
        if (witness := self.witness_of(operand, marked)) is None:
            return operand.values(functools.partial(self.rescue, device))
        if not any(map(operand.overlaps, _written_by(marked.call))):
            self._compare(device, witness)
        return operand.values(reading(witness))

    def _compare(self, device: Device, witness: Witness) -> None:
        try:
            self.rescue(
                device, witness.address, rescued := memoryview(bytearray(len(witness.data)))
            )
        except UnreadableError:
            return
        self._distrusted = rescued.tobytes() != witness.data.tobytes()


def _on(device: Device, stream: int, calls: list[MarkedCall]) -> list[MarkedCall]:
    return [marked for marked in calls if marked.call.device is device and marked.stream == stream]


def reading(witness: Witness) -> Read:
    def read(address: int, into: memoryview) -> None:
        into[:] = witness.data[address - witness.address :][: len(into)]

    return read


def _written_by(call: Call | KernelCall) -> list[View]:
    arguments, names = (
        arguments_of(call),
        (call.operator if isinstance(call, Call) else call.kernel).written,
    )
    written = [arguments.get(name) for name in names]
    return [view for view in written if isinstance(view, View)]


class _Gathered:
    def __init__(self) -> None:
        self.evidence: Evidence | None = None
        self.lock = threading.RLock()


def gather(wait: float = 0.0) -> Evidence | None:
    """The evidence of this process's fault, if it has had one."""
    deadline = time.monotonic() + wait
    # The probe asks only the default stream. Marks tell whether the others have caught up.
    while not (dead := devices.dead(max(0.0, deadline - time.monotonic()))):
        if time.monotonic() >= deadline or not is_behind():
            return None
        time.sleep(0.005)
    gathered = session.part(_Gathered)
    with gathered.lock:
        if gathered.evidence is None or gathered.evidence.devices != dead:
            with plain_torch(keep_grad_mode=True):
                gathered.evidence = Evidence(dead)
        return gathered.evidence
