"""Follows one bad value through a replay, element by element, back to where it first appears.

An operator that only moves values about is run on their labels too, so an equal value from
elsewhere is never taken for the one that is followed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from saferepr._base import _torch
from saferepr._base.interrupts import ignoring
from saferepr._base.views import View
from saferepr._replay.run.following.labels import LABEL, NOWHERE, UNKNOWN, Labels
from saferepr._replay.run.following.provenance import ignores_values, tensors_among
from saferepr._replay.run.result import Origin

_LARGEST_FLOATS = 1 << 22
_MOVERS = frozenset(
    """
    cat stack index _unsafe_index index_select gather take embedding masked_select where masked_fill
    repeat roll flip constant_pad_nd index_put _index_put_impl index_copy index_fill scatter
    masked_scatter copy slice_scatter select_scatter _unsafe_view tril triu upsample_nearest1d
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d reflection_pad2d
    """.split()  # noqa: SIM905
)
_DATA = ("self", "tensors", "weight", "other", "src", "source", "values", "value")
# The first result of these holds some of the input's values, and any others hold positions.
_PICKERS = frozenset(
    """
    sort topk max min amax amin _unique2 unique_consecutive unique_dim median mode kthvalue cummax
    cummin
    """.split()  # noqa: SIM905
)
# No result of these is one of the input's values, however equal it may be.
_MAKERS = frozenset(
    """
    argmax argmin nonzero count_nonzero bincount searchsorted bucketize multinomial
    repeat_interleave fill zero random lift_fresh
    """.split()  # noqa: SIM905
)


class Shadows:
    def __init__(self, value: float) -> None:
        self.value = value
        self.labels = Labels()
        self._has_left_torch = False

    def add_input(self, tensor: torch.Tensor, origin: Origin) -> None:
        if (holds := self._holds(tensor)) is not None:
            self.labels.add_input(tensor, holds, origin)

    def carried(self, overload: _torch.Overload, given: Mapping[str, Any]) -> torch.Tensor | None:
        """The labels that the operator passes to its first result. It must not have run yet."""
        name = overload.overloadpacket.__name__.removesuffix("_")
        data = {key: value for key, value in given.items() if key in _DATA}
        held = [self._labels_of(t) for t in tensors_among(data.values())]
        found = [labels for labels in held if labels is not None]
        self._has_left_torch |= bool(found) and name == "_local_scalar_dense"
        numbers = (value for value in given.values() if type(value) in (int, float))
        if self._has_left_torch and not found and self.value in numbers:
            return torch.tensor(UNKNOWN)  # Python may be handing back what `item()` gave it.
        if not found or name in _MAKERS or ignores_values(overload):
            return None
        with ignoring(RuntimeError, IndexError):
            only_moves = not (given.get("accumulate") or {"reduce", "out"} & given.keys())
            if name in _MOVERS and only_moves:
                moved = {key: self._in_place_of(value) for key, value in data.items()}
                result: torch.Tensor = overload(**{**given, **moved})
                return result
            # Whatever leaves the value where it was, such as a cast or `+ 0`, makes nothing.
            if name in ("_to_copy", "clone") or torch.Tag.pointwise in overload.tags:
                return torch.stack(torch.broadcast_tensors(*found)).amax(0)
            sources = torch.cat([labels[labels != NOWHERE] for labels in found]).unique()
            if name in _PICKERS and len(sources) == 1:
                return torch.tensor(float(sources))
        return torch.tensor(UNKNOWN)  # The operator may have moved the value, or made it anew.

    def follow(
        self, outputs: list[torch.Tensor], carried: torch.Tensor | None, here: Callable[[], Origin]
    ) -> None:
        for place, output in enumerate(outputs):
            if (holds := self._holds(output)) is None:
                continue
            labels = torch.zeros(output.shape, dtype=LABEL)
            if carried is not None and not place:
                labels.copy_(carried)
            if (is_made := holds & (labels == NOWHERE)).any():
                labels[is_made] = self.labels.label_for(here())
            self.labels.set(output, labels * holds)

    def _holds(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The elements that have the value, or None if there are none."""
        if not View.of(tensor) or tensor.dtype is torch.bool or tensor.is_complex():
            return None
        if tensor.is_floating_point():
            if tensor.numel() > _LARGEST_FLOATS:
                return None
            holds = tensor.double() == self.value
        else:
            holds = tensor.long() == self.value
        return holds if holds.any() else None

    def _labels_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The labels of the elements that have the value, or None if there are none."""
        holds = self._holds(tensor)
        return None if holds is None else self.labels.of(tensor).clamp(min=UNKNOWN) * holds

    def _in_place_of(self, value: object) -> object:
        if isinstance(value, (list, tuple)):
            return [self._in_place_of(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return NOWHERE
        labels = self._labels_of(value)
        return torch.zeros(value.shape, dtype=LABEL) if labels is None else labels
