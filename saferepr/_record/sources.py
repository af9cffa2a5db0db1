"""Where a tensor's values can be had from, and the reading of them."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Literal

import torch

from saferepr import _torch
from saferepr._device import devices
from saferepr._device.interface import Device, Health, UnreadableError
from saferepr._record import evidence as faults
from saferepr._record.evidence import Evidence
from saferepr._record.views import Read, View

Source = Literal["live", "rescued", "witnessed", "unsure", "uncomputed", "lost"]

_WORST_FIRST: tuple[Source, ...] = ("uncomputed", "lost", "unsure", "witnessed", "rescued", "live")
_BUSY_SECONDS = 1.0
WAY_OUT = "guard mode keeps the device alive"


@dataclass(frozen=True)
class Access:
    """`read` is None if there are no values, and may still raise UnreadableError."""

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
    evidence = faults.gather()
    witness = evidence.witness_of(view) if evidence and failed.source == "rescued" else None
    if witness is None:
        return Access("lost", reason=f"{error}; {WAY_OUT}")
    return Access("witnessed", faults.reading(witness, view.address))


def access_to(tensor: torch.Tensor, view: View) -> Access:
    """Reads nothing yet."""
    device = devices.device_for(view.device)
    if device and device.health(_BUSY_SECONDS) is Health.DEAD and (evidence := faults.gather()):
        block = _torch.address_of(tensor) - tensor.storage_offset() * view.itemsize
        return _frozen(evidence, device, view, _age(evidence, device, int(block)))
    read = functools.partial(_read_live, tensor)
    if tensor.is_cpu and devices.dead() and view.span and tensor.is_pinned():
        return Access("unsure", read, "pinned, so a copy into it may not have run")
    return Access("live", read)


def access_to_noted(view: View) -> Access:
    """For a view that the culprit's call noted, and which therefore existed at the fault."""
    device, evidence = devices.device_for(view.device), faults.gather()
    if not (device and evidence and device in evidence.devices and view.strides is not None):
        return Access("lost", reason="it has been freed or overwritten since")
    if view.span and not view.address:
        return Access("lost", reason="it has no memory of its own")
    return _frozen(evidence, device, view, "rescued")


def _age(evidence: Evidence, device: Device, block: int) -> Source:
    stream = device.stream_of(block)
    if device.allocated_before(block, evidence.passed_us(device, stream)):
        return "rescued"
    if device.allocated_before(block, evidence.stopped_us(device, stream)) is False:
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
    if source == "unsure" and evidence.witness_of(view) is None:
        return Access(source, read, "the work that writes it may not have run")
    return Access("rescued", read)


def _read_nothing(address: int, into: memoryview) -> None:
    """An empty tensor has no bytes."""


def _read_live(tensor: torch.Tensor, address: int, into: memoryview) -> None:
    """One copy and no kernel, whatever the tensor's strides and dtype."""
    start = address - _torch.address_of(tensor) + tensor.storage_offset() * tensor.element_size()
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    raw.set_(tensor.untyped_storage(), start, (len(into),), (1,))
    try:
        torch.frombuffer(into, dtype=torch.uint8).copy_(raw)
    except RuntimeError as error:  # it died after the probe
        raise UnreadableError(str(error).partition("\n")[0]) from None


def with_flags(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Apply the conjugation or negation that `like` keeps as a flag, not in its bytes."""
    values = values.conj().resolve_conj() if like.is_conj() else values
    return values.neg() if like.is_neg() else values


def values_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """A dense tensor's values on the CPU, `unsure` ones included; None if they cannot be had."""
    if (view := View.of(tensor)) is None:
        return None
    if tensor.is_cpu:
        return tensor.detach()
    values = _load(view, access_to(tensor, view))
    return None if values is None else with_flags(values, tensor)


def noted_values(view: View) -> torch.Tensor | None:
    return _load(view, access_to_noted(view))


def _load(view: View, access: Access) -> torch.Tensor | None:
    try:
        return view.load(access.read) if access.read else None
    except UnreadableError as error:
        return _load(view, fallback(view, access, error))
