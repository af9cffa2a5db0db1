"""Follows one bad value through a replay, element by element, back to where it first appears.

Every tensor that holds the value has a shadow, which numbers the origin of each such element. An
operator that only moves values about is run on the shadows too.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from saferepr._base import _torch
from saferepr._base.interrupts import ignoring
from saferepr._base.places import Location
from saferepr._base.views import View
from saferepr._replay.run.provenance import tensors_among
from saferepr._replay.run.result import Origin

_NOWHERE, _UNKNOWN = 0, 1
_LARGEST_FLOATS = 1 << 22
_MOVERS = frozenset(
    """
    cat stack index index_select gather take embedding masked_select where masked_fill repeat roll
    flip constant_pad_nd index_put _index_put_impl index_copy index_fill scatter masked_scatter copy
    slice_scatter select_scatter _unsafe_view tril triu
    """.split()  # noqa: SIM905
)
_DATA = ("self", "tensors", "weight", "other", "src", "source", "values", "value")
# These pick some of their input's values, but not by a position that the call gives.
_PICKERS = frozenset(["sort", "topk", "max", "min", "amax", "amin", "_unique2", "median", "mode"])


class Shadows:
    def __init__(self, value: float) -> None:
        self.value = value
        self._origins: list[Origin | None] = [None, None]
        self._shadows = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor]()

    def add_input(self, tensor: torch.Tensor, path: str) -> None:
        if (holds := self._holds(tensor)) is not None:
            shadow = self._shadow_of(tensor, holds)
            is_new = holds & (shadow == _UNKNOWN)
            self._store(tensor, shadow.masked_fill(is_new, self._number(Origin(input=path))))

    def origin_of(self, tensor: torch.Tensor, position: list[int]) -> Origin | None:
        holds = self._holds(tensor)
        if holds is None or len(position) != tensor.dim():
            return None
        return self._origins[int(self._shadow_of(tensor, holds)[tuple(position)])]

    def carried(self, overload: _torch.Overload, given: Mapping[str, Any]) -> torch.Tensor | None:
        """The origins that the operator passes on. Ask before it runs, since it may overwrite."""
        name = overload.overloadpacket.__name__.removesuffix("_")
        data = {key: value for key, value in given.items() if key in _DATA}
        shadows = [
            shadow
            for t in tensors_among(data.values())
            if (shadow := self._shadow_if_held(t)) is not None
        ]
        if not shadows:
            return None
        with ignoring(RuntimeError, IndexError):
            if name in _MOVERS and not given.get("accumulate") and "reduce" not in given:
                moved = {key: self._in_place_of(value) for key, value in data.items()}
                result: torch.Tensor = overload(**{**given, **moved})
                return result
            if name in _PICKERS:
                origins = shadows[0][shadows[0] != _NOWHERE].unique()
                return origins[0] if len(origins) == 1 else torch.tensor(_UNKNOWN)
            # Whatever else leaves the value where it was, such as a cast or `+ 0`, makes nothing.
            if name in ("_to_copy", "clone") or torch.Tag.pointwise in overload.tags:
                return torch.stack(torch.broadcast_tensors(*shadows)).amax(0)
        return None

    def follow(
        self,
        output: torch.Tensor,
        carried: torch.Tensor | None,
        where: Callable[[], Location | None],
    ) -> None:
        if (holds := self._holds(output)) is None:
            return
        shadow = torch.zeros(output.shape, dtype=torch.int32)
        if carried is not None:
            with ignoring(RuntimeError):  # Another of the operator's outputs has that shape.
                shadow.copy_(carried)
        if (is_made := holds & (shadow == _NOWHERE)).any():
            shadow[is_made] = self._number(Origin(where()))
        self._store(output, shadow * holds)

    def _holds(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Where the tensor has the value. None if it has it nowhere."""
        if not View.of(tensor) or tensor.dtype is torch.bool or tensor.is_complex():
            return None
        if tensor.is_floating_point():
            if tensor.numel() > _LARGEST_FLOATS:
                return None
            holds = tensor.double() == self.value
        else:
            holds = tensor.long() == self.value
        return holds if holds.any() else None

    def _shadow_if_held(self, tensor: torch.Tensor) -> torch.Tensor | None:
        holds = self._holds(tensor)
        return None if holds is None else self._shadow_of(tensor, holds)

    def _shadow_of(self, tensor: torch.Tensor, holds: torch.Tensor) -> torch.Tensor:
        return self._part_of_storage(tensor).clamp(min=_UNKNOWN) * holds

    def _in_place_of(self, value: object) -> object:
        if isinstance(value, (list, tuple)):
            return [self._in_place_of(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return _NOWHERE
        shadow = self._shadow_if_held(value)
        return torch.zeros(value.shape, dtype=torch.int32) if shadow is None else shadow

    def _part_of_storage(self, tensor: torch.Tensor) -> torch.Tensor:
        memory = tensor.untyped_storage()
        elements = memory.nbytes() // tensor.element_size()
        if memory not in self._shadows or len(self._shadows[memory]) != elements:
            self._shadows[memory] = torch.zeros(elements, dtype=torch.int32)
        return self._shadows[memory].as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )

    def _store(self, tensor: torch.Tensor, shadow: torch.Tensor) -> None:
        # An expanded tensor has each element several times, and cannot be written as it is.
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())
        self._part_of_storage(tensor)[once].copy_(shadow[once])

    def _number(self, origin: Origin) -> int:
        if origin not in self._origins:
            self._origins.append(origin)
        return self._origins.index(origin)
