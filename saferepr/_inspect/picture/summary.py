"""What stands above a picture: the range, the histogram, and the elements that stand out."""

from __future__ import annotations

import math
from typing import TypedDict

import torch

from saferepr._base.extremes import Extremes
from saferepr._base.views import View
from saferepr._inspect.display.numbers import dtype_name, number_text
from saferepr._inspect.evidence.bad_elements import positions_at
from saferepr._inspect.picture.subject import Subject

_BINS = 40
_LARGEST_SAMPLE = 1 << 20
_MOST_MARKED = 200
_CHANNELS, _SMALLEST_IMAGE = (1, 3, 4), 8


class SummaryDict(TypedDict):
    name: str
    shape: list[int]
    dtype: str
    device: str
    source: str
    range: list[str] | None  # It is of the finite values.
    histogram: list[int]
    sampled: bool
    nans: int
    infinities: int
    bad: int
    marked: list[list[int]]  # These are the first bad elements, and then the first non-finite.
    channels: int | None  # This dimension holds the colours, if it is shaped like an image.


class Summary:
    """It reads the tensor once, a block at a time."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self.extremes = Extremes()
        self._marked: list[list[int]] = subject.bad[:_MOST_MARKED].tolist()
        self._samples: list[torch.Tensor] = []
        # The step is odd, so that the sample does not keep to the same few columns.
        self._step = math.ceil(subject.view.elements / _LARGEST_SAMPLE) | 1
        for block in subject.view.blocks():
            self._add(block)

    @property
    def range(self) -> tuple[float, float]:
        return self.extremes.lowest, self.extremes.highest

    def _add(self, block: View) -> None:
        numbers = self._subject.numbers(block)
        if (finite := self.extremes.add(numbers)).numel() < numbers.numel():
            self._mark(block, ~numbers.isfinite())
        if finite.numel():
            self._samples.append(finite.flatten()[:: self._step].to(torch.float64, copy=True))

    def _mark(self, block: View, mask: torch.Tensor) -> None:
        if room := _MOST_MARKED - len(self._marked):
            positions, _ = positions_at(self._subject.view, block, mask.nonzero()[:room])
            self._marked += [at for at in positions.tolist() if at not in self._marked]

    def to_dict(self) -> SummaryDict:
        subject, view = self._subject, self._subject.view
        return {
            "name": subject.name,
            "shape": list(view.shape),
            "dtype": dtype_name(view.dtype),
            "device": subject.device,
            "source": subject.source,
            "range": [*map(self._text, self.range)] if self._samples else None,
            "histogram": self._histogram(),
            "sampled": self._step > 1,
            "nans": self.extremes.nans,
            "infinities": self.extremes.infinities,
            "bad": len(subject.bad),
            "marked": self._marked,
            "channels": _channels_of(view.shape),
        }

    def _text(self, number: float) -> str:
        dtype = self._subject.view.dtype
        if dtype.is_floating_point or dtype.is_complex:
            return number_text(number, dtype.to_real())
        is_exact = abs(number) < (2**53 if dtype.itemsize == 8 else 2**24)
        return str(int(number)) if is_exact else f"about {number:.6g}"

    def _histogram(self) -> list[int]:
        if not self._samples:
            return []
        shares = share_of_range(torch.cat(self._samples), *self.range)
        return [int(count) for count in shares.histc(_BINS, 0, 1)]


def share_of_range(numbers: torch.Tensor, lowest: float, highest: float) -> torch.Tensor:
    """It works in halves, since the range itself may overflow."""
    return ((numbers.double() / 2 - lowest / 2) / (highest / 2 - lowest / 2 or 1)).clamp(0, 1)


def _channels_of(shape: tuple[int, ...]) -> int | None:
    for axis in (len(shape) - 3, len(shape) - 1) if len(shape) >= 3 else ():
        sides = [shape[n] for n in range(len(shape) - 3, len(shape)) if n != axis]
        if shape[axis] in _CHANNELS and min(sides) >= _SMALLEST_IMAGE:
            return axis
    return None
