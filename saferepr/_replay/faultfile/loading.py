"""Rebuilds a fault file's tensors on the CPU, with stand-ins for those that it lacks."""

from __future__ import annotations

import io
import math
import mmap
from typing import Any

import torch

from saferepr._base.views import View
from saferepr._inspect.cpu_copies.copying import typed
from saferepr._replay.faultfile.fault_file import FaultFile, region_name
from saferepr._replay.faultfile.manifest import SavedTensor


class NotInThisTorchError(NotImplementedError):
    def __init__(self, name: str) -> None:
        super().__init__(f"this torch has no {name}")


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise NotInThisTorchError(name)
    return dtype


class _Computed(torch.autograd.Function):
    """Gives a tensor a history, since a leaf that requires grad may not be changed in place."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: object, *grads: object) -> tuple[None, None]:
        return None, None


class Tensors:
    """Fresh for each attempt, which may change them."""

    def __init__(self, file: FaultFile) -> None:
        self._file = file
        self._regions: dict[int, torch.UntypedStorage] = {}
        self.loaded: list[tuple[torch.Tensor, SavedTensor]] = []

    def tensor_at(self, index: int, cls: type[torch.Tensor] = torch.Tensor) -> torch.Tensor:
        facts = self._file.manifest["tensors"][index]
        dtype, shape = dtype_named(facts["dtype"]), tuple(facts["shape"])
        if facts["region"] is None:
            tensor = _stand_in(dtype, shape)
        else:
            view = View(0, dtype, shape, tuple(facts["strides"]), torch.device("cpu"))
            tensor = view.over(self._region(facts["region"]), facts["offset"])
        tensor = tensor.conj() if facts["conj"] else tensor
        tensor = tensor.neg() if facts["neg"] else tensor
        is_computed = facts["requires_grad"] and not facts["leaf"]
        tensor = typed(tensor, cls, facts["requires_grad"] and not is_computed)
        if is_computed:
            tensor = _Computed.apply(tensor, torch.zeros((), requires_grad=True))
        self.loaded.append((tensor, facts))
        return tensor

    def _region(self, index: int) -> torch.UntypedStorage:
        if index not in self._regions:
            data = io.BytesIO(self._file.read(region_name(index)))
            self._regions[index] = torch.load(data, weights_only=True).untyped_storage()
        return self._regions[index]


def _stand_in(dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Zeros that take no memory until they are written."""
    if not (elements := math.prod(shape)):
        return torch.zeros(shape, dtype=dtype)
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    flat = torch.frombuffer(mmap.mmap(-1, elements * dtype.itemsize, **private), dtype=dtype)
    return flat.view(shape).detach()
