"""The range and spread of a tensor's values, read a block at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch

from saferepr._base.extremes import Extremes
from saferepr._base.views import Read, View
from saferepr._inspect.display.numbers import number_text


@dataclass
class Statistics:
    """A tensor's extremes, and the mean and spread of its finite values."""

    dtype: torch.dtype
    extremes: Extremes = field(default_factory=Extremes)
    finite: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0

    @classmethod
    def of(cls, view: View, read: Read) -> Statistics:
        found = cls(view.dtype)
        for block in view.blocks():
            found._add(block.values(read))
        return found

    def _add(self, values: torch.Tensor) -> None:
        wide = self.extremes.add(values).double()
        if not (count := wide.numel()):
            return
        variance, mean = map(float, torch.var_mean(wide, correction=0))
        # This is Chan's formula for the variance of two groups together.
        shift, share = mean - self.mean, count / (self.finite + count)
        self.squared_deviations += variance * count + shift * shift * self.finite * share
        self.mean += shift * share
        self.finite += count

    def __str__(self) -> str:
        facts, extremes = [], self.extremes
        if self.finite:
            facts += [f"min {number_text(extremes.lowest, self.dtype)}"]
            facts += [f"max {number_text(extremes.highest, self.dtype)}", f"mean {self.mean:.6g}"]
            facts += [f"std {math.sqrt(self.squared_deviations / self.finite):.6g}"]
        if not extremes.is_finite:
            facts += [f"NaNs {extremes.nans}", f"infinities {extremes.infinities}"]
        return ", ".join(facts)
