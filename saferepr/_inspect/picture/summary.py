"""What stands above a picture: the whole tensor's range, and the elements that stand out."""

from __future__ import annotations

from typing import TypedDict

from saferepr._base.extremes import Extremes
from saferepr._inspect.display.numbers import dtype_name
from saferepr._inspect.evidence.bad_elements import positions_at
from saferepr._inspect.picture.subject import Subject

_MOST_MARKED = 200
_CHANNELS, _SMALLEST_IMAGE = (1, 3, 4), 8


class Summary(TypedDict):
    name: str
    shape: list[int]
    dtype: str
    device: str
    source: str
    range: list[str] | None  # The lowest and the highest finite value.
    nans: int
    infinities: int
    bad: int
    marked: list[list[int]]  # The first bad elements, and then the first non-finite ones.
    channels: int | None  # The dimension of the colours, if the tensor is shaped like an image.


def summary_of(subject: Subject) -> Summary:
    """The facts of a tensor, which is read once, a block at a time."""
    view, found = subject.view, Extremes()
    marked: list[list[int]] = subject.bad[:_MOST_MARKED].tolist()
    for block in view.blocks():
        numbers, room = subject.numbers(block), _MOST_MARKED - len(marked)
        if found.add(numbers).numel() < numbers.numel() and room:
            positions, _ = positions_at(view, block, (~numbers.isfinite()).nonzero()[:room])
            marked += [at for at in positions.tolist() if at not in marked]
    ends = found.lowest, found.highest
    return {
        "name": subject.name,
        "shape": list(view.shape),
        "dtype": dtype_name(view.dtype),
        "device": subject.device,
        "source": subject.source,
        "range": [*map(subject.text_of, ends)] if found.lowest <= found.highest else None,
        "nans": found.nans,
        "infinities": found.infinities,
        "bad": len(subject.bad),
        "marked": marked,
        "channels": _channels_of(view.shape),
    }


def _channels_of(shape: tuple[int, ...]) -> int | None:
    for axis in (len(shape) - 3, len(shape) - 1) if len(shape) >= 3 else ():
        sides = [shape[n] for n in range(len(shape) - 3, len(shape)) if n != axis]
        if shape[axis] in _CHANNELS and min(sides) >= _SMALLEST_IMAGE:
            return axis
    return None
