"""Which values get which colours in one plane of a picture, so that outliers do not flatten it."""

from __future__ import annotations

import math
from typing import Literal, TypedDict

import torch

from saferepr._base.extremes import Extremes
from saferepr._base.views import View
from saferepr._inspect.picture.subject import Subject

# `auto` clips outliers, `full` clips nothing, and `log` clips only values far off, as a mask's are.
Scaling = Literal["auto", "full", "log"]

_BINS = 40
_LARGEST_SAMPLE = 1 << 18
_FAR_OFF = 20  # A gap this many times as wide as the other values' range sets a group apart.
_FENCE = 3  # Tukey's "far out": this many interquartile ranges beyond a quartile.
_WHITES = (1, 255)


class Clipped(TypedDict):
    count: int
    farthest: str


class ScaleDict(TypedDict):
    range: list[str] | None  # The values of the first and the last colour, if any value is finite.
    below: Clipped | None
    above: Clipped | None
    histogram: list[int]
    sampled: bool  # Whether the histogram is of a sample.


class Scale:
    """The scale of one plane, or of an image's planes together."""

    def __init__(
        self, subject: Subject, planes: list[View], scaling: Scaling, is_image: bool
    ) -> None:
        self._subject, self._extremes = subject, Extremes()
        blocks = [block for plane in planes for block in plane.blocks()]
        # The step is odd, so that the sample does not keep to the same few columns.
        self._step = math.ceil(sum(block.elements for block in blocks) / _LARGEST_SAMPLE) | 1
        self._sample = torch.cat([self._sample_of(block) for block in blocks])
        self.low, self.high = ends = self._extremes.lowest, self._extremes.highest
        self._unit: float | None = None  # A log scale is linear within this distance of zero.
        self._below = self._above = 0
        if self.low < self.high and scaling != "full":
            self._fit(torch.cat([self._sample, self._sample.new_tensor(ends)]).unique(), scaling)
        if is_image and scaling == "auto":
            self.low, self.high = _black_and_white(*ends) or (self.low, self.high)
        if ends[0] < self.low or ends[1] > self.high:
            for numbers in map(subject.numbers, blocks):
                is_finite = numbers.isfinite()
                self._below += int(((numbers < self.low) & is_finite).count_nonzero())
                self._above += int(((numbers > self.high) & is_finite).count_nonzero())

    def _sample_of(self, block: View) -> torch.Tensor:
        finite = self._extremes.add(self._subject.numbers(block))
        return finite.flatten()[:: self._step].to(torch.float64, copy=True)

    def _fit(self, distinct: torch.Tensor, scaling: Scaling) -> None:
        """Fits the scale to the sorted values. Each counts once, however often it occurs."""
        kept = _without_far_groups(distinct)
        if scaling == "log":
            sizes = kept[kept != 0].abs().sort().values
            self._unit = max(float(sizes[len(sizes) // 100]), float(sizes[-1]) * 1e-30)
        else:
            kept = _within_fences(kept)
        self.low, self.high = float(kept[0]), float(kept[-1])

    def shares(self, numbers: torch.Tensor) -> torch.Tensor:
        """Where each number lies on the scale, from 0 to 1."""
        low, high = self.low, self.high
        if self._unit:
            numbers = (numbers.double() / self._unit).asinh()
            low, high = math.asinh(low / self._unit), math.asinh(high / self._unit)
        # Halves are used, since the range itself may overflow.
        return ((numbers / 2 - low / 2) / (high / 2 - low / 2 or 1)).clamp(0, 1).nan_to_num()

    @property
    def clips(self) -> bool:
        return bool(self._below or self._above)

    def to_dict(self) -> ScaleDict:
        text, found = self._subject.text_of, self._extremes

        def clipped(count: int, farthest: float) -> Clipped | None:
            return {"count": count, "farthest": text(farthest)} if count else None

        shown = self._sample[(self.low <= self._sample) & (self._sample <= self.high)]
        return {
            "range": [text(self.low), text(self.high)] if len(self._sample) else None,
            "below": clipped(self._below, found.lowest),
            "above": clipped(self._above, found.highest),
            "histogram": [int(count) for count in self.shares(shown).histc(_BINS, 0, 1)],
            "sampled": self._step > 1,
        }


def _without_far_groups(distinct: torch.Tensor) -> torch.Tensor:
    """The sorted values, less any group that lies far off, such as scores masked with -1e9."""
    while len(distinct) > 2:
        gap, before = (distinct / 2).diff().max(0)
        groups = distinct.tensor_split([int(before) + 1])
        tight = [each for each in groups if 0 < (each[-1] / 2 - each[0] / 2) * _FAR_OFF < gap]
        if not tight:
            break
        distinct = min(tight, key=lambda group: float(group.abs().max()))
    return distinct


def _within_fences(distinct: torch.Tensor) -> torch.Tensor:
    quarter = len(distinct) // 4
    first, third = distinct[quarter], distinct[-1 - quarter]
    reach = _FENCE * (third - first)
    return distinct[(first - reach <= distinct) & (distinct <= third + reach)]


def _black_and_white(lowest: float, highest: float) -> tuple[float, float] | None:
    """The usual range of an image, if its values fill a good part of one and hardly leave it."""
    fitting = (top for top in _WHITES if lowest >= -top / 10 and top / 4 <= highest <= top * 1.1)
    return next(((0.0, float(top)) for top in fitting), None)
