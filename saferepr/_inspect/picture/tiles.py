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
from saferepr._inspect.picture.scale import Scale, ScaleDict, Scaling
from saferepr._inspect.picture.subject import Subject

# A cell's byte is its level on the scale, unless it holds one of these. The last one wins.
_HIGHEST_LEVEL, _BELOW, _ABOVE, _INFINITY, _NAN, _BAD = range(250, 256)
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
    indices: list[int]  # One for every dimension, of which those on screen are ignored.
    channels: int | None
    scaling: Scaling


class TileDict(TypedDict):
    window: Window
    planes: list[str]  # The cells in base64, row by row. An image has a plane for each colour.
    texts: list[str] | None
    scale: ScaleDict


class Tiles:
    """The tiles of one tensor. The scale of the latest plane is kept for zooming and moving."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._latest: tuple[object, Scale] | None = None

    def at(self, window: Window) -> TileDict:
        subject = self._subject
        rows, columns = _indices(window["rows"]), _indices(window["columns"])
        if not 0 < len(rows) * len(columns) <= _MOST_CELLS:
            raise SafereprError(f"a picture has from 1 to {_MOST_CELLS} cells")
        planes = list(_planes(subject.view, window))
        scale, is_image = self._scale_of(planes, window), window["channels"] is not None
        parts = [
            p.part(slice(rows.start, rows.stop), slice(columns.start, columns.stop)) for p in planes
        ]
        levels = [_levels(subject, p, (rows.step, columns.step), scale, is_image) for p in parts]
        _mark_bad(levels[0], subject.bad, window)
        is_exact = rows.step == columns.step == 1 and levels[0].numel() <= _MOST_TEXTS
        return {
            "window": window,
            "planes": [base64.b64encode(bytes(p.flatten().tolist())).decode() for p in levels],
            "texts": _texts(subject, parts) if is_exact else None,
            "scale": scale.to_dict(),
        }

    def _scale_of(self, planes: list[View], window: Window) -> Scale:
        choice = window["scaling"], window["channels"] is not None
        if self._latest is None or self._latest[0] != (planes, choice):
            self._latest = (planes, choice), Scale(self._subject, planes, *choice)
        return self._latest[1]


def _indices(extent: Extent) -> range:
    return range(extent["start"], extent["stop"], extent["step"])


def _planes(view: View, window: Window) -> Iterator[View]:
    """The whole plane in which the window lies, as a matrix. An image has one for each colour."""
    sides, channels = (window["rows"], window["columns"]), window["channels"]
    corner = list(window["indices"])
    for side in sides:
        if side["axis"] is not None:
            corner[side["axis"]] = 0
    shape = tuple(1 if side["axis"] is None else view.shape[side["axis"]] for side in sides)
    is_inside = all(0 <= index < size for index, size in zip(corner, view.shape, strict=True))
    is_inside &= all(s["start"] >= 0 and s["stop"] <= n for s, n in zip(sides, shape, strict=True))
    if not is_inside:
        raise SafereprError(f"that is outside the tensor, whose shape is {list(view.shape)}")
    strides = tuple(0 if s["axis"] is None else (view.strides or ())[s["axis"]] for s in sides)
    for colour in range(1 if channels is None else min(3, view.shape[channels])):
        if channels is not None:
            corner[channels] = colour
        yield replace(view.part(*corner), shape=shape, strides=strides)


def _levels(
    subject: Subject, plane: View, steps: tuple[int, int], scale: Scale, is_image: bool
) -> torch.Tensor:
    cells = [math.ceil(size / step) for size, step in zip(plane.shape, steps, strict=True)]
    if plane.elements > _BLOCK_ELEMENTS and max(cells) > 1:
        strides = plane.strides or ()
        axis = max((0, 1), key=lambda axis: (cells[axis] > 1, strides[axis]))
        middle = cells[axis] // 2 * steps[axis]
        halves = [
            plane.part(*[slice(None)] * axis, s) for s in (slice(middle), slice(middle, None))
        ]
        return torch.cat([_levels(subject, half, steps, scale, is_image) for half in halves], axis)
    numbers = subject.numbers(plane)[None]
    kernel = [min(step, size) for step, size in zip(steps, plane.shape, strict=True)]

    def means(values: torch.Tensor) -> torch.Tensor:
        return F.avg_pool2d(values.float(), kernel, ceil_mode=True)

    levels = means(scale.shares(numbers)) * _HIGHEST_LEVEL
    if scale.clips and not is_image:  # An image's clipped values are simply black or white.
        # Masked values stay out of a cell's mean, or the mask's edge would look like low values.
        unmasked = means(numbers >= scale.low)
        levels = torch.where(unmasked > 0, levels / unmasked, _BELOW)
        levels[means(numbers > scale.high) == 1] = _ABOVE
    if not numbers.sum().isfinite():
        levels[means(numbers.isinf()) > 0] = _INFINITY
        levels[means(numbers.isnan()) > 0] = _NAN
    return levels[0].round().to(torch.uint8)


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
