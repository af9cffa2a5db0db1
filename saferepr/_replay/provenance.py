"""Follows doubtful inputs, and NaN or infinity, through a replay's operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from saferepr import _torch
from saferepr._places import Location
from saferepr._record.table import operators

# How sure it is that a value is a mistake. Masks hold -inf on purpose.
_MASK, _MINUS_INFINITY, _INFINITY, _NAN = range(1, 5)


def key_of(tensor: torch.Tensor) -> int:
    return _torch.storage_key(tensor) if tensor.layout == torch.strided else id(tensor)


def _ignores_values(overload: Any) -> bool:
    name = overload.overloadpacket.__name__
    return bool(name.endswith("_like") or name.startswith("new_") or "empty" in name)


class Taint:
    """Which tensors depend on the values of certain inputs, such as the stand-ins."""

    def __init__(self) -> None:
        self.keys: set[int] = set()
        self.steered = False  # Python has read one, so anything may depend on it

    def affect(self, tensor: torch.Tensor) -> bool:
        return self.steered or key_of(tensor) in self.keys

    def follow(
        self, overload: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
    ) -> None:
        if _ignores_values(overload) or self.keys.isdisjoint(map(key_of, inputs)):
            # A freed tensor's key is reused. A write in place may cover only a part.
            self.keys -= set(map(key_of, outputs)) - set(map(key_of, inputs))
            return
        self.keys.update(map(key_of, outputs))
        shaped = torch.Tag.dynamic_output_shape in overload.tags and overload not in operators()
        self.steered |= shaped or torch.Tag.data_dependent_output in overload.tags


@dataclass(frozen=True)
class Origin:
    severity: int
    location: Location | None = None
    input: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"location": self.location and self.location.to_dict(), "input": self.input}


def _severity(tensor: torch.Tensor) -> int:
    dense = tensor.layout == torch.strided and not tensor.is_meta and not tensor.is_nested
    if not (dense and tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel()):
        return 0
    lowest, highest = map(float, tensor.detach().aminmax())
    if math.isnan(highest):
        return _NAN
    return _INFINITY if highest == math.inf else _MINUS_INFINITY if lowest == -math.inf else 0


class NonFinite:
    """Where the NaN or infinity in each tensor came from."""

    def __init__(self) -> None:
        self._origins: dict[int, Origin] = {}
        self.first: Origin | None = None

    def add_input(self, tensor: torch.Tensor, path: str) -> None:
        if severity := _severity(tensor):
            origin = Origin(_MASK if severity == _MINUS_INFINITY else severity, input=path)
            self._origins.setdefault(key_of(tensor), origin)

    def origin_of(self, tensor: torch.Tensor) -> Origin | None:
        return self._origins.get(key_of(tensor))

    def inherited(self, inputs: list[torch.Tensor]) -> Origin | None:
        """Ask before the operator runs, since it may overwrite them."""
        held = [self.origin_of(t) for t in inputs if self.origin_of(t)]
        present = [
            self.origin_of(t)
            for t in inputs
            if held and (_severity(t) or not t.is_floating_point())
        ]
        return max(filter(None, present), key=lambda origin: origin.severity, default=None)

    def follow(
        self,
        overload: Any,
        scalars: list[float],
        inherited: Origin | None,
        outputs: list[torch.Tensor],
        where: Callable[[], Location | None],
    ) -> None:
        is_empty = "empty" in overload.overloadpacket.__name__
        for output in outputs:
            severity, origin = 0 if is_empty else _severity(output), None
            if output.dtype in (torch.int32, torch.int64) and not _ignores_values(overload):
                origin = inherited if inherited and inherited.severity > _MASK else None
            elif severity and inherited and (inherited.severity > _MASK or severity < _NAN):
                origin = inherited
            elif severity:
                on_purpose = severity < _NAN and any(map(math.isinf, scalars))
                origin = Origin(_MASK if on_purpose else severity, where())
            if origin:
                self._origins[key_of(output)] = origin
                if severity == _NAN or origin.severity >= _INFINITY:
                    self.first = self.first or origin
            elif not _torch.schema_of(overload).is_mutable:  # a write may cover only a part
                self._origins.pop(key_of(output), None)
