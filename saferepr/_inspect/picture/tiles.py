"""The part of a picture that is on screen, with a byte for each cell."""

from __future__ import annotations

import base64
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TypedDict

import torch
import torch.nn.functional as F

from saferepr._base.errors import SafereprError
from saferepr._base.views import View
from saferepr._inspect.display.numbers import number_text
from saferepr._inspect.picture.subject import Subject
from saferepr._inspect.picture.summary import Summary, share_of_range

# A cell's byte is its level in the range, unless it holds one of these. The last one wins.
_HIGHEST_LEVEL, _INFINITY, _NAN, _BAD = 252, 253, 254, 255
_MOST_CELLS, _MOST_TEXTS = 1 << 21, 1 << 14
_BLOCK_ELEMENTS = 1 << 20


class Extent(TypedDict):
    """Along one side of the picture, each cell stands for `step` elements."""

    axis: int | None  # A tensor of fewer than two dimensions lacks one.
    start: int
    stop: int
    step: int


class Window(TypedDict):
    rows: Extent
    columns: Extent
    indices: list[int]  # It has one for every dimension, of which those on screen are ignored.
    channels: int | None


class TileDict(TypedDict):
    window: Window
    planes: list[str]  # Each is in base64, row by row. An image has one for each colour.
    texts: list[str] | None


def tile_of(subject: Subject, summary: Summary, window: Window) -> TileDict:
    rows, columns = (_indices(window[side]) for side in ("rows", "columns"))
    if not 0 < len(rows) * len(columns) <= _MOST_CELLS:
        raise SafereprError(f"a picture has from 1 to {_MOST_CELLS} cells")
    planes = list(_planes(subject.view, window))
    scale = summary.range
    if window["channels"] is not None:
        scale = next(((0, top) for top in (1, 255) if 0 <= scale[0] <= scale[1] <= top), scale)
    levels = [_levels(subject, plane, (rows.step, columns.step), scale) for plane in planes]
    _mark_bad(levels[0], subject.bad, window)
    is_exact = rows.step == columns.step == 1 and levels[0].numel() <= _MOST_TEXTS
    return {
        "window": window,
        "planes": [base64.b64encode(bytes(each.flatten().tolist())).decode() for each in levels],
        "texts": _texts(subject, planes) if is_exact else None,
    }


def _indices(extent: Extent) -> range:
    return range(extent["start"], extent["stop"], extent["step"])


def _planes(view: View, window: Window) -> Iterator[View]:
    """The window as matrices: one for each colour, or else one."""
    sides, channels = (window["rows"], window["columns"]), window["channels"]
    corner = list(window["indices"])
    for side in sides:
        if side["axis"] is not None:
            corner[side["axis"]] = side["start"]
    sizes = [1 if side["axis"] is None else view.shape[side["axis"]] for side in sides]
    is_inside = all(0 <= index < size for index, size in zip(corner, view.shape, strict=True))
    if not is_inside or any(side["stop"] > size for side, size in zip(sides, sizes, strict=True)):
        raise SafereprError(f"that is outside the tensor, whose shape is {list(view.shape)}")
    shape = tuple(side["stop"] - side["start"] for side in sides)
    strides = tuple(0 if s["axis"] is None else (view.strides or ())[s["axis"]] for s in sides)
    for colour in range(1 if channels is None else min(3, view.shape[channels])):
        if channels is not None:
            corner[channels] = colour
        yield replace(view.part(*corner), shape=shape, strides=strides)


def _levels(
    subject: Subject, plane: View, steps: tuple[int, int], scale: tuple[float, float]
) -> torch.Tensor:
    cells = [math.ceil(size / step) for size, step in zip(plane.shape, steps, strict=True)]
    if plane.elements > _BLOCK_ELEMENTS and max(cells) > 1:
        strides = plane.strides or ()
        axis = max((0, 1), key=lambda axis: (cells[axis] > 1, strides[axis]))
        middle = cells[axis] // 2 * steps[axis]
        halves = [
            plane.part(*[slice(None)] * axis, s) for s in (slice(middle), slice(middle, None))
        ]
        return torch.cat([_levels(subject, half, steps, scale) for half in halves], axis)
    numbers = subject.numbers(plane)[None]
    kernel = [min(step, size) for step, size in zip(steps, plane.shape, strict=True)]
    means = F.avg_pool2d(numbers, kernel, ceil_mode=True)
    flags = []
    if not means.isfinite().all():
        flags = [(_INFINITY, numbers.isinf()), (_NAN, numbers.isnan())]
    levels = (share_of_range(means.nan_to_num(), *scale) * _HIGHEST_LEVEL).nan_to_num().round()
    for code, mask in flags:
        levels[F.avg_pool2d(mask.float(), kernel, ceil_mode=True) > 0] = code
    return levels[0].to(torch.uint8)


def _mark_bad(levels: torch.Tensor, bad: torch.Tensor, window: Window) -> None:
    sides = window["rows"], window["columns"]
    for axis, index in enumerate(window["indices"]):
        side = next((side for side in sides if side["axis"] == axis), None)
        if side:
            bad = bad[(side["start"] <= bad[:, axis]) & (bad[:, axis] < side["stop"])]
        elif axis != window["channels"]:
            bad = bad[bad[:, axis] == index]
    rows, columns = (
        bad.new_zeros(len(bad))
        if s["axis"] is None
        else (bad[:, s["axis"]] - s["start"]) // s["step"]
        for s in sides
    )
    levels[rows, columns] = _BAD


def _texts(subject: Subject, planes: list[View]) -> list[str]:
    by_plane = [plane.values(subject.read).flatten().tolist() for plane in planes]
    return [
        ", ".join(number_text(number, subject.view.dtype) for number in cell)
        for cell in zip(*by_plane, strict=True)
    ]
