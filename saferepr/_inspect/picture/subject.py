"""A tensor that is being looked at."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from saferepr._base.errors import SafereprError
from saferepr._base.views import Read, View
from saferepr._inspect.cpu_copies.copies import refusal
from saferepr._inspect.cpu_copies.recover import recover
from saferepr._inspect.display.numbers import number_text
from saferepr._inspect.evidence import sources
from saferepr._inspect.evidence.bad_elements import bad_positions, positions_in_operand
from saferepr._watch.operators.requirements import Breach

_LARGEST_MADE_DENSE = 1 << 26


@dataclass(frozen=True)
class Subject:
    """The tensor in a picture. Torch functions must be disabled while it is used."""

    name: str
    view: View
    read: Read
    source: str
    device: str
    bad: torch.Tensor  # A row of indices for each element that broke the rule.

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> Subject:
        if tensor.is_meta or tensor.is_nested or not tensor.numel():
            raise SafereprError(f"{name} has no grid of values to show")
        if (view := View.of(tensor)) is None:
            dense = cls.of(name, _made_dense(name, tensor))
            return replace(dense, source=sources.source_of(tensor), device=str(tensor.device))
        return cls.of_view(name, view, sources.access_to(tensor, view))

    @classmethod
    def of_view(cls, name: str, view: View, access: sources.Access) -> Subject:
        access = sources.confirmed(access, view)
        if access.read is None:
            raise refusal(view, access)
        source = f"{access.source}: {access.reason}" if access.reason else access.source
        bad = bad_positions(view, access.read)
        return cls(name, view, access.read, source, str(view.device), bad)

    @classmethod
    def of_operand(cls, breach: Breach) -> Subject:
        copy = cls.of(breach.requirement.operand, breach.values)
        device = str(breach.requirement.tensor.device)
        source = "as the operator got it"
        return replace(copy, source=source, device=device, bad=positions_in_operand(breach))

    def numbers(self, part: View) -> torch.Tensor:
        """The part's values in a dtype that every reduction takes. Complex ones give magnitudes."""
        values = part.values(self.read)
        values = values.abs() if values.is_complex() else values
        return values.double() if values.element_size() == 8 else values.float()

    def text_of(self, number: float) -> str:
        """One of `numbers` as text, which says so if their dtype has rounded it."""
        dtype = self.view.dtype
        if dtype.is_floating_point or dtype.is_complex:
            return number_text(number, dtype.to_real())
        is_exact = abs(number) < (2**53 if dtype.itemsize == 8 else 2**24)
        return str(int(number)) if is_exact else f"about {number:.6g}"


def _made_dense(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() <= _LARGEST_MADE_DENSE:
        copy = recover(tensor, strict=True)
        dense: torch.Tensor = copy.dequantize() if copy.is_quantized else copy.to_dense()
        if View.of(dense):
            return dense
    raise SafereprError(f"{name} is not a dense tensor: view a dense part of it")
