"""Follows doubtful inputs, and NaN or infinity, through a replay's operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from saferepr._base import _torch
from saferepr._base._torch import Overload
from saferepr._base.places import Location
from saferepr._replay.run.result import Origin
from saferepr._watch.operators.table import operators

# These rank how sure it is that a value is a mistake. Masks hold -inf on purpose.
_MASK, _MINUS_INFINITY, _INFINITY, _NAN = range(1, 5)
_FIND_IT = "to find the step that made it, rerun under torch.autograd.set_detect_anomaly(True)"


def tensors_among(values: Iterable[object]) -> list[torch.Tensor]:
    """An operator's argument or result may be a list of them."""
    flat = [item for v in values for item in (v if isinstance(v, (list, tuple)) else (v,))]
    return [value for value in flat if isinstance(value, torch.Tensor)]


def key_of(tensor: torch.Tensor) -> int:
    return _torch.storage_key(tensor) if tensor.layout == torch.strided else id(tensor)


def _ignores_values(overload: Overload) -> bool:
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
        if _ignores_values(overload) or self.keys.isdisjoint(map(key_of, inputs)):
            # A freed tensor's key is reused. A write in place may cover only a part.
            self.keys -= set(map(key_of, outputs)) - set(map(key_of, inputs))
            return
        self.keys.update(map(key_of, outputs))
        shaped = torch.Tag.dynamic_output_shape in overload.tags and overload not in operators()
        self.steered |= shaped or torch.Tag.data_dependent_output in overload.tags


@dataclass(frozen=True)
class Blemish:
    """NaN or infinity in a tensor: how sure it is to be a mistake, and where it came from."""

    severity: int
    origin: Origin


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
        self._blemishes: dict[int, Blemish] = {}
        self.first: Blemish | None = None

    def add_input(self, tensor: torch.Tensor, path: str) -> None:
        is_weight = isinstance(tensor, torch.nn.Parameter)
        if severity := _severity(tensor):
            origin = Origin(input=path, detail=_FIND_IT if is_weight else None)
            blemish = Blemish(_MASK if severity == _MINUS_INFINITY else severity, origin)
            self._blemishes.setdefault(key_of(tensor), blemish)

    def blemish_of(self, tensor: torch.Tensor) -> Blemish | None:
        return self._blemishes.get(key_of(tensor))

    def inherited(self, inputs: list[torch.Tensor]) -> Blemish | None:
        """Ask before the operator runs, since it may overwrite them."""
        held = [self.blemish_of(t) for t in inputs if self.blemish_of(t)]
        present = [
            self.blemish_of(t)
            for t in inputs
            if held and (_severity(t) or not t.is_floating_point())
        ]
        return max(filter(None, present), key=lambda blemish: blemish.severity, default=None)

    def _masked_row(self, inputs: list[torch.Tensor]) -> str | None:
        """Softmax and its kin turn a row in which everything is masked into NaN."""
        for tensor in inputs:
            if (blemish := self.blemish_of(tensor)) and tensor.dim() and tensor.shape[-1] > 1:
                for row in (tensor == -math.inf).all(-1).nonzero()[:1].tolist():
                    made_at = blemish.origin.location
                    name = (
                        blemish.origin.input or f"what {made_at.short if made_at else 'it'} masked"
                    )
                    return f"there, {f'row {row} of ' if row else ''}{name} is all -inf"
        return None

    def follow(
        self,
        overload: Overload,
        scalars: list[float],
        inherited: Blemish | None,
        inputs: list[torch.Tensor],
        outputs: list[torch.Tensor],
        where: Callable[[], Location | None],
    ) -> None:
        is_empty = "empty" in overload.overloadpacket.__name__
        for output in outputs:
            severity, blemish = 0 if is_empty else _severity(output), None
            if output.dtype in (torch.int32, torch.int64) and not _ignores_values(overload):
                blemish = inherited if inherited and inherited.severity > _MASK else None
            elif severity and inherited and (inherited.severity > _MASK or severity < _NAN):
                blemish = inherited
            elif severity:
                on_purpose = severity < _NAN and any(map(math.isinf, scalars))
                origin = Origin(
                    where(), detail=self._masked_row(inputs) if severity == _NAN else None
                )
                blemish = Blemish(_MASK if on_purpose else severity, origin)
            if blemish:
                self._blemishes[key_of(output)] = blemish
                if severity == _NAN or blemish.severity >= _INFINITY:
                    self.first = self.first or blemish
            elif not _torch.schema_of(overload).is_mutable:  # A write may cover only a part.
                self._blemishes.pop(key_of(output), None)
