"""Follows doubtful inputs through a replay's operators."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from saferepr._base import _torch
from saferepr._base._torch import Overload
from saferepr._watch.operators.table import operators


def tensors_among(values: Iterable[object]) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results, each of which may be a list."""
    flat = [item for v in values for item in (v if isinstance(v, (list, tuple)) else (v,))]
    return [value for value in flat if isinstance(value, torch.Tensor)]


def key_of(tensor: torch.Tensor) -> int:
    return _torch.storage_key(tensor) if tensor.layout == torch.strided else id(tensor)


def ignores_values(overload: Overload) -> bool:
    name = overload.overloadpacket.__name__
    return bool(name.endswith("_like") or name.startswith("new_") or "empty" in name)


class Taint:
    """Which tensors depend on the values of certain inputs, such as the stand-ins."""

    def __init__(self) -> None:
        self.keys: set[int] = set()
        self.steered = False  # Once Python has read one, anything may depend on it.

    def affect(self, tensor: torch.Tensor) -> bool:
        return self.steered or key_of(tensor) in self.keys

    def follow(
        self, overload: Overload, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
    ) -> None:
        if ignores_values(overload) or self.keys.isdisjoint(map(key_of, inputs)):
            # A freed tensor's key is reused. A write in place may cover only a part.
            self.keys -= set(map(key_of, outputs)) - set(map(key_of, inputs))
            return
        self.keys.update(map(key_of, outputs))
        shaped = torch.Tag.dynamic_output_shape in overload.tags and overload not in operators()
        self.steered |= shaped or torch.Tag.data_dependent_output in overload.tags
