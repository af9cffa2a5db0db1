"""What a debugger lists when the user expands a tensor."""

from __future__ import annotations

from typing import Any

import torch

from saferepr._device.interface import Health
from saferepr._evidence import sources
from saferepr._recorder.views import View, plain_torch
from saferepr._render.line import number_text
from saferepr._text import size_text

_LARGEST_COPY = 256 << 20
_LONGEST_LIST = 10_000


class Text:
    """Shown without a string's quotes."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def children_of(tensor: torch.Tensor) -> dict[str, Any]:
    with plain_torch():
        children: dict[str, Any] = {} if tensor.is_nested else {"shape": tensor.shape}
        children |= {"dtype": tensor.dtype, "device": tensor.device}
        if not tensor.is_meta and sources.health_of(tensor.device) is not Health.BUSY:
            children["source"] = Text(sources.source_of(tensor))
            children |= _contents(tensor)
        children["requires_grad"] = tensor.requires_grad
        if tensor.grad_fn is not None:
            children["grad_fn"] = tensor.grad_fn
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
            children["grad"] = tensor.grad
        return {**vars(tensor), **children}


def _contents(tensor: torch.Tensor) -> dict[str, Any]:
    view = View.of(tensor)
    if view is None:
        return {f"part {n}": part for n, part in enumerate(sources.parts_of(tensor))}
    found: dict[str, Any] = {"stride": view.strides}
    size = view.elements * view.itemsize
    if size > _LARGEST_COPY:
        return {**found, "cpu": Text(f"{size_text(size)}: saferepr.recover() makes the copy")}
    if (values := sources.values_of(tensor)) is None:
        return found
    if view.elements and not values.is_complex():
        found["statistics"] = Text(_statistics(values))
    found["values"] = values.tolist() if view.elements <= _LONGEST_LIST else Text(_printed(values))
    return found if tensor.is_cpu else {**found, "cpu": values}


def _printed(values: torch.Tensor) -> str:
    return " ".join(repr(values).split())


def _statistics(values: torch.Tensor) -> str:
    floating = values.is_floating_point()
    numbers = (
        values if values.dtype == torch.float64 else values.float() if floating else values.long()
    )
    finite = numbers if not floating or numbers.isfinite().all() else numbers[numbers.isfinite()]
    facts: dict[str, Any] = {}
    if finite.numel():
        std, mean = torch.std_mean(finite if floating else finite.double(), correction=0)
        facts = {"min": finite.min(), "max": finite.max(), "mean": mean, "std": std}
    if finite is not numbers:
        facts |= {"NaNs": numbers.isnan().sum(), "infinities": numbers.isinf().sum()}
    return ", ".join(f"{name} {number_text(fact.item())}" for name, fact in facts.items())
