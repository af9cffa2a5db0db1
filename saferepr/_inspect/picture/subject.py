"""A tensor that is being looked at."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from saferepr._base.errors import SafereprError
from saferepr._base.views import Read, View
from saferepr._inspect.cpu_copies.copies import refusal
from saferepr._inspect.cpu_copies.recover import recover
from saferepr._inspect.evidence import sources
from saferepr._inspect.evidence.bad_elements import bad_positions, positions_in_operand
from saferepr._watch.operators.requirements import Breach

_LARGEST_MADE_DENSE = 1 << 26


@dataclass(frozen=True)
class Subject:
    """Use it with torch functions disabled."""

    name: str
    view: View
    read: Read
    source: str
    device: str
    bad: torch.Tensor  # It has a row of indices for each element that broke the rule.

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
        """Its values in a dtype that every reduction takes. Of complex ones, the magnitudes."""
        values = part.values(self.read)
        values = values.abs() if values.is_complex() else values
        return values.double() if values.element_size() == 8 else values.float()


def _made_dense(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() <= _LARGEST_MADE_DENSE:
        copy = recover(tensor, strict=True)
        dense: torch.Tensor = copy.dequantize() if copy.is_quantized else copy.to_dense()
        if View.of(dense):
            return dense
    raise SafereprError(f"{name} is not a dense tensor: view a dense part of it")
