"""The range of a tensor's finite values, and how many of its values are NaN or infinite."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

_UINT64 = getattr(torch, "uint64", None)


@dataclass
class Extremes:
    """A scan of dense CPU tensors of any dtype. Real and imaginary parts count as two values."""

    lowest: float = math.inf
    highest: float = -math.inf
    nans: int = 0
    plus_infinities: int = 0
    minus_infinities: int = 0

    @classmethod
    def of(cls, values: torch.Tensor) -> Extremes:
        (found := cls()).add(values)
        return found

    @property
    def infinities(self) -> int:
        return self.plus_infinities + self.minus_infinities

    @property
    def is_finite(self) -> bool:
        return not (self.nans or self.infinities)

    def add(self, values: torch.Tensor) -> torch.Tensor:
        """Takes in one more block, and returns its finite values."""
        if not (values := _reducible(values.detach())).numel():
            return values
        lowest, highest = values.min().item(), values.max().item()
        if math.isfinite(lowest) and math.isfinite(highest):
            self.lowest, self.highest = min(self.lowest, lowest), max(self.highest, highest)
            return values
        self.nans += int(values.isnan().count_nonzero())
        self.plus_infinities += int(values.isposinf().count_nonzero())
        self.minus_infinities += int(values.isneginf().count_nonzero())
        return self.add(values[values.isfinite()])


def _reducible(values: torch.Tensor) -> torch.Tensor:
    """The same numbers in a dtype that torch's reductions take."""
    if values.is_complex():
        return torch.view_as_real(values.resolve_conj())
    if values.is_floating_point():
        return values.float() if values.element_size() == 1 else values
    return values.double() if values.dtype == _UINT64 else values.long()
