"""The one-line view of a tensor: one small read, healthy or dead."""

from __future__ import annotations

import itertools
import time
from dataclasses import replace
from typing import Any

import torch

from saferepr import _torch
from saferepr._device.interface import Health, UnreadableError
from saferepr._evidence import sources
from saferepr._evidence.sources import Access
from saferepr._interrupts import ours
from saferepr._recorder.views import View, plain_torch
from saferepr._state import session
from saferepr._text import counted

_SHOWN = 6
_LONGEST_READ = 1 << 16
_BUSY_SECONDS = 0.5
_STATES = {
    "rescued": "value at the fault",
    "witnessed": "value copied just before the fault",
    "uncomputed": "never computed",
}


class _Patience:
    """A list of variables waits for a busy device once, not once for each tensor."""

    spent_until = 0.0


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def number_text(number: Any) -> str:
    if isinstance(number, complex):
        return f"{number.real:.4g}{number.imag:+.4g}j"
    return repr(float(f"{number:.4g}")) if isinstance(number, float) else repr(number)


def tensor_line(tensor: torch.Tensor) -> str:
    with plain_torch():
        if torch.nn.parameter.is_lazy(tensor):
            return f"{type(tensor).__name__} {dtype_name(tensor.dtype)} {tensor.device} (no values)"
        shape = "nested" if tensor.is_nested else ", ".join(map(str, tensor.shape))
        words = [f"{type(tensor).__name__}[{shape}]", dtype_name(tensor.dtype), str(tensor.device)]
        return " ".join([*words, *_autograd(tensor), _contents(tensor)])


def view_line(view: View) -> str:
    """The line of a tensor that the culprit's call noted."""
    with plain_torch():
        head = f"Tensor{list(view.shape)} {dtype_name(view.dtype)} {view.device}"
        if view.device.type == "cpu":
            return f"{head} (its values then were not kept)"
        return f"{head} {_values(view, sources.access_to_noted(view))}"


def storage_line(storage: Any) -> str:
    with plain_torch():
        memory, dtype = _torch.untyped(storage), getattr(storage, "dtype", torch.uint8)
        tensor = torch.empty(0, dtype=dtype, device=memory.device).set_(memory)
        head = f"{type(storage).__name__}[{tensor.numel()}] {dtype_name(dtype)} {tensor.device}"
        return f"{head} {_contents(tensor, written=False)}"


def _autograd(tensor: torch.Tensor) -> list[str]:
    try:
        grad_fn = tensor.grad_fn
    except ours(RuntimeError):  # It is a view whose base was changed under no_grad.
        return ["grad_fn=<invalid>"]
    if grad_fn is not None:
        return [f"grad_fn={type(grad_fn).__name__}"]
    return ["requires_grad"] if tensor.requires_grad else []


def _is_busy(device: torch.device) -> bool:
    patience = session.part(_Patience)
    wait = _BUSY_SECONDS if time.monotonic() > patience.spent_until else 0.0
    if busy := sources.health_of(device, wait) is Health.BUSY:
        patience.spent_until = time.monotonic() + _BUSY_SECONDS
    return busy


def _contents(tensor: torch.Tensor, written: bool = True) -> str:
    if tensor.is_meta:
        return "(no values)"
    if _is_busy(tensor.device):
        return "(device busy)"
    if view := View.of(tensor):
        written = written and _torch.writes_to(tensor) > 0
        return _values(view, sources.access_to(tensor, view), written)
    if parts := sources.parts_of(tensor):
        layout = str(tensor.layout).removeprefix("torch.")
        holder = (
            "wrapping" if layout == "strided" and not tensor.is_nested else f"{layout}, storing"
        )
        return f"{holder} {counted(parts[0].numel(), 'value')} {_contents(parts[0])}"
    if sources.health_of(tensor.device) is Health.DEAD:
        return "(device lost; unreadable: it is not a dense tensor)"
    if tensor.is_quantized:
        first = tensor[(slice(_SHOWN),) * tensor.dim()].dequantize().cpu().flatten()
        return f"= {_list_text(first[:_SHOWN].tolist(), tensor.numel(), tensor.dim())}"
    return "(no values of its own)"


def _values(view: View, access: Access, written: bool = False) -> str:
    try:
        shown = f"= {_first_values(view, access)}" if access.read else ""
    except UnreadableError as error:
        return _values(view, sources.fallback(view, access, error), written)
    if access.source == "live":
        return shown
    unread = "unreadable" if access.source == "lost" else access.source
    state = _STATES.get(access.source) or f"{unread}: {access.reason}"
    if written and access.source == "rescued":
        state += "; written in place, later writes never happened"
    return f"(device lost; {state}) {shown}".rstrip()


def _first_values(view: View, access: Access) -> str:
    assert access.read and view.strides is not None
    if not view.elements:
        return "[]"
    positions = itertools.product(*(range(min(size, _SHOWN)) for size in view.shape))
    offsets = [
        sum(index * stride for index, stride in zip(position, view.strides, strict=True))
        for position in itertools.islice(positions, _SHOWN)
    ]
    offsets = list(itertools.takewhile(lambda at: at * view.itemsize < _LONGEST_READ, offsets))
    span = replace(view, shape=(max(offsets) + 1,), strides=(1,)).load(access.read)
    try:
        span = view.with_flags(span)
        numbers = [span[offset].item() for offset in offsets]
    except ours(RuntimeError):  # Its dtype packs bits.
        return "<packed bits>"
    return _list_text(numbers, view.elements, len(view.shape))


def _list_text(numbers: list[Any], elements: int, dimensions: int) -> str:
    text = ", ".join(map(number_text, numbers)) + (", …" if elements > len(numbers) else "")
    return f"[{text}]" if dimensions else text
