"""Where a tensor's values can be had from, and the reading of them."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Literal

import torch

from saferepr._base import _torch
from saferepr._base.interrupts import ours
from saferepr._base.views import Read, View
from saferepr._inspect.evidence.culprit import Evidence, gather, reading
from saferepr._watch.device import devices
from saferepr._watch.device.interface import Device, Health, UnreadableError

Source = Literal["live", "rescued", "witnessed", "unsure", "uncomputed", "lost"]

_WORST_FIRST: tuple[Source, ...] = ("uncomputed", "lost", "unsure", "witnessed", "rescued", "live")
CERTAIN: tuple[Source, ...] = ("live", "rescued", "witnessed")
_BUSY_SECONDS = 1.0
WAY_OUT = "guard mode keeps the device alive"
_NOTED = "_saferepr_noted"
_GONE = "it may have been freed or overwritten since"


@dataclass(frozen=True)
class Access:
    """The way to a tensor's values. `read` is None without any, and may raise UnreadableError."""

    source: Source
    read: Read | None = None
    reason: str | None = None


def health_of(name: torch.device, wait: float = _BUSY_SECONDS) -> Health:
    device = devices.device_for(name)
    return device.health(wait) if device else Health.HEALTHY


def parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold the values of one that is not dense."""
    if inner := _torch.wrapped_tensors(tensor):
        return inner
    if _torch.has_own_dispatch(type(tensor)):
        return [value for value in vars(tensor).values() if isinstance(value, torch.Tensor)]
    if tensor.is_nested or (tensor.layout != torch.strided and not tensor.is_mkldnn):
        return [_torch.sparse_values(tensor)]
    return []


def source_of(tensor: torch.Tensor) -> Source:
    if view := View.of(tensor):
        return confirmed(access_to(tensor, view), view).source
    if parts := parts_of(tensor):
        return min(map(source_of, parts), key=_WORST_FIRST.index)
    return "lost" if health_of(tensor.device) is Health.DEAD else "live"


def confirmed(access: Access, view: View) -> Access:
    """`access`, or what it becomes if the memory turns out to be unreadable."""
    if access.read and view.span and access.source != "live":
        try:
            access.read(view.address, memoryview(bytearray(1)))
        except UnreadableError as error:
            return fallback(view, access, error)
    return access


def fallback(view: View, failed: Access, error: UnreadableError) -> Access:
    evidence = gather()
    witness = evidence.witness_of(view) if evidence and failed.source == "rescued" else None
    if witness is None:
        return Access("lost", reason=f"{error}; {WAY_OUT}")
    return Access("witnessed", reading(witness))


def access_to(tensor: torch.Tensor, view: View) -> Access:
    """The way to a dense tensor's values. It reads nothing yet."""
    if hasattr(tensor.untyped_storage(), _NOTED):
        return access_to_noted(view)
    device = devices.device_for(view.device)
    health = device.health(_BUSY_SECONDS) if device else Health.HEALTHY
    if device and health is Health.DEAD and (evidence := gather()):
        is_known = evidence.witness_of(view) or (
            _is_in_step(evidence, device, view)
            and evidence.has_noted(view)
            and not evidence.may_be_stale(device, view.address)
        )
        # A later tensor may lie where the culprit's call saw another.
        is_same = is_known and _predates_culprit(evidence, device, view)
        source = "rescued" if is_same else _source_by_age(evidence, device, view)
        return _frozen(evidence, device, view, source)
    if health is Health.BUSY and devices.dead():  # Reading it might never end.
        return Access("lost", reason=f"{view.device} is busy, and may be waiting for the dead GPU")
    read = functools.partial(_read_live, tensor)
    if tensor.is_cpu and devices.dead() and view.span and tensor.is_pinned():
        return Access("unsure", read, "pinned, so a copy into it may not have run")
    return Access("live", read)


def access_to_noted(view: View) -> Access:
    """The way to a view that the culprit's call noted, and so existed at its launch."""
    device, evidence = devices.device_for(view.device), gather()
    culprit = evidence.culprits_marks if evidence else None
    if not (device and evidence and culprit and device in evidence.devices and not view.is_sparse):
        return Access("lost", reason=_GONE)
    if view.span and not view.address:
        return Access("lost", reason="it has no memory of its own")
    if _is_in_step(evidence, device, view) or evidence.witness_of(view):
        return _frozen(evidence, device, view, "rescued")
    # Another stream may not have computed it yet, or may have gone on to reuse its memory.
    if device is not culprit.call.device:
        return _frozen(evidence, device, view, "unsure")
    if not _predates_culprit(evidence, device, view):
        return Access("lost", reason=_GONE)
    return _frozen(evidence, device, view, _source_by_age(evidence, device, view))


def noted_tensor(view: View) -> torch.Tensor | None:
    """A dead tensor over the memory of a noted view, with the values that it had then."""
    if not (view.span and access_to_noted(view).read) or view.is_neg:
        return None
    memory = _torch.storage_at(view.address, view.device, view.span)
    setattr(memory, _NOTED, True)
    tensor = torch.empty(0, dtype=view.dtype, device=view.device)
    # With `data`, setting its memory does not count as a write.
    tensor = tensor.set_(memory, 0, view.shape, view.strides or ()).data
    return tensor.conj() if view.is_conj else tensor


def _is_in_step(evidence: Evidence, device: Device, view: View) -> bool:
    """Whether the memory belongs to the culprit's own stream."""
    if (culprit := evidence.culprits_marks) is None or device is not culprit.call.device:
        return False
    return device.stream_of(view.address) in (culprit.stream, None)


def _allocated_before(device: Device, view: View, moment: int | None) -> bool | None:
    return None if moment is None else device.allocated_before(view.address, moment)


def _predates_culprit(evidence: Evidence, device: Device, view: View) -> bool:
    culprit = evidence.culprits_marks
    return bool(culprit and _allocated_before(device, view, culprit.started))


def _source_by_age(evidence: Evidence, device: Device, view: View) -> Source:
    stream = device.stream_of(view.address)
    if stream is None or evidence.may_be_stale(device, view.address):
        return "unsure"
    if _allocated_before(device, view, evidence.passed(device, stream)):
        return "rescued"
    if _allocated_before(device, view, evidence.stopped(device, stream)) is False:
        return "uncomputed"
    return "unsure"


def _frozen(evidence: Evidence, device: Device, view: View, source: Source) -> Access:
    if not view.span:
        return Access("rescued", _read_nothing)
    if source == "uncomputed":
        return Access(source)
    read = functools.partial(evidence.rescue, device)
    if any(map(view.overlaps, evidence.written)):
        return Access("unsure", read, "the fault interrupted a write to it")
    if source == "unsure":
        return Access(source, read, "the work that writes it may not have run")
    return Access("rescued", read)


def _read_nothing(address: int, into: memoryview) -> None:
    """An empty tensor has no bytes."""


def _read_live(tensor: torch.Tensor, address: int, into: memoryview) -> None:
    """Read with one copy and no kernel, whatever the tensor's strides and dtype."""
    start = address - _torch.address_of(tensor) + tensor.storage_offset() * tensor.element_size()
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    raw.set_(tensor.untyped_storage(), start, (len(into),), (1,))
    try:
        torch.frombuffer(into, dtype=torch.uint8).copy_(raw)
    except ours(RuntimeError) as error:  # It died after the probe.
        raise UnreadableError(str(error).partition("\n")[0]) from None


def values_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """A dense tensor's values on the CPU, `unsure` ones included; None if they cannot be had."""
    if (view := View.of(tensor)) is None:
        return None
    if tensor.is_cpu:
        return tensor.detach()
    return load(view, access_to(tensor, view))


def load(view: View, access: Access) -> torch.Tensor | None:
    try:
        return view.values(access.read) if access.read else None
    except UnreadableError as error:
        return load(view, fallback(view, access, error))
