"""A tensor's values in rows, as torch prints them. Only those that are printed are read."""

from __future__ import annotations

import itertools
import math

import torch

from saferepr._base import _torch
from saferepr._base.views import Read, View


def rows_text(view: View, read: Read) -> str:
    threshold, edge = _torch.print_limits()
    if view.elements <= threshold:
        return _torch.printed(view.values(read))
    miniature = torch.zeros(_smallest_summarised(view.shape, threshold, edge), dtype=view.dtype)
    ends = [
        [slice(edge), slice(-edge, None)] if size > 2 * edge else [slice(None)]
        for size in view.shape
    ]
    for corner in itertools.product(*ends) if edge else ():
        miniature[corner] = view.part(*corner).values(read)
    return _torch.printed(miniature)


def _smallest_summarised(shape: tuple[int, ...], threshold: float, edge: int) -> list[int]:
    """A shape of which torch prints the same corners."""
    longest = 2 * edge + 1
    while math.prod(smaller := [min(size, longest) for size in shape]) <= threshold:
        longest *= 2
    return smaller
