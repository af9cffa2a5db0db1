"""The range and spread of a tensor's values, read a block at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from saferepr._base.views import Read, View
from saferepr._inspect.display.numbers import number_text

_UINT64 = getattr(torch, "uint64", None)


@dataclass
class Statistics:
    """All but the counts are of the finite values."""

    dtype: torch.dtype
    finite: int = 0
    nans: int = 0
    infinities: int = 0
    lowest: float = math.inf
    highest: float = -math.inf
    mean: float = 0.0
    squared_deviations: float = 0.0

    @classmethod
    def of(cls, view: View, read: Read) -> Statistics:
        found = cls(view.dtype)
        for block in view.blocks():
            found._add(block.values(read))
        return found

    def _add(self, values: torch.Tensor) -> None:
        wide = values.double()
        if not (is_finite := wide.isfinite()).all():
            self.nans += int(wide.isnan().sum())
            self.infinities += int(wide.isinf().sum())
            wide = wide[is_finite]
        if not (count := wide.numel()):
            return
        is_exact_as_long = not values.is_floating_point() and values.dtype != _UINT64
        lowest, highest = (values.long() if is_exact_as_long else wide).aminmax()
        self.lowest = min(self.lowest, lowest.item())
        self.highest = max(self.highest, highest.item())
        variance, mean = map(float, torch.var_mean(wide, correction=0))
        # This is Chan's formula for the variance of two groups together.
        shift, share = mean - self.mean, count / (self.finite + count)
        self.squared_deviations += variance * count + shift * shift * self.finite * share
        self.mean += shift * share
        self.finite += count

    def __str__(self) -> str:
        facts = []
        if self.finite:
            facts += [f"min {number_text(self.lowest, self.dtype)}"]
            facts += [f"max {number_text(self.highest, self.dtype)}", f"mean {self.mean:.6g}"]
            facts += [f"std {math.sqrt(self.squared_deviations / self.finite):.6g}"]
        if self.nans or self.infinities:
            facts += [f"NaNs {self.nans}", f"infinities {self.infinities}"]
        return ", ".join(facts)
