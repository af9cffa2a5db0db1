"""Copies objects by pickling, which finds tensors wherever they hide, and leaves those out."""

from __future__ import annotations

import io
import marshal
import pickle
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch

from saferepr._base import _torch
from saferepr._base.interrupts import ours
from saferepr._base.storing.stored_names import RENAMES, stored
from saferepr._base.views import View
from saferepr._inspect.cpu_copies.tensor_table import NEEDED, TensorTable
from saferepr._inspect.evidence.recall import build
from saferepr._inspect.evidence.sources import source_of
from saferepr._watch.recorder.notes import Container


@stored
def tensor_at(index: int, cls: type) -> torch.Tensor:
    raise pickle.UnpicklingError("only saferepr's own unpickler has the tensors")


@stored
def object_at(index: int) -> object:
    raise pickle.UnpicklingError("only saferepr's own unpickler has the shared objects")


@stored
def set_tensor_state(
    tensor: torch.Tensor | None, state: tuple[dict[str, object], torch.Tensor | None]
) -> None:
    attributes, grad = state
    if tensor is not None:
        vars(tensor).update(attributes)
        if grad is not None and tensor.is_leaf:
            tensor.grad = grad.detach()


@stored
def storage_of(tensor: torch.Tensor | None, dtype: torch.dtype | None) -> object:
    if tensor is None:
        return None
    return tensor.untyped_storage() if dtype is None else tensor.view(dtype).storage()


@stored
def cpu_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


@stored
def same(value: object) -> object:
    return value


def typed(tensor: torch.Tensor, cls: type[torch.Tensor], requires_grad: bool) -> torch.Tensor:
    """`tensor` as an instance of its original class."""
    if cls is torch.Tensor:
        return tensor.requires_grad_(requires_grad)
    instance: torch.Tensor = _torch.make_subclass(cls, tensor, requires_grad)
    return instance


class TensorPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, table: TensorTable, with_grads: bool) -> None:
        super().__init__(file)
        self.table, self.rank, self._with_grads = table, NEEDED, with_grads

    def reducer_override(self, value: Any) -> object:
        cls = type(value)
        if cls is View:
            return tensor_at, (self.table.add(value, self.rank), torch.Tensor)
        if cls is Container:
            return build, (value.cls, value.keys, value.items)
        if issubclass(cls, torch.Tensor) and View.of(value):
            state = dict(vars(value)), self._grad_of(value)
            arguments = self.table.add(value, self.rank), cls
            return tensor_at, arguments, state, None, None, set_tensor_state
        if issubclass(cls, (torch.UntypedStorage, torch.TypedStorage)):
            memory = _torch.untyped(value)
            whole = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)
            return storage_of, (whole, getattr(value, "dtype", None))
        if cls is types.CodeType:
            # With cloudpickle it could lose its file name, which debuggers need.
            return marshal.loads, (marshal.dumps(value),)
        if cls is torch.device:
            return NotImplemented if value.type in ("cpu", "meta") else (torch.device, ("cpu",))
        if issubclass(cls, torch.Generator) and value.device.type != "cpu":
            return cpu_generator, (value.initial_seed(),)
        return self.reduce_other(value)

    def _grad_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The tensor's gradient, or None if its values are in any doubt."""
        grad = tensor.grad if self._with_grads and tensor.is_leaf else None
        if grad is None or not View.of(grad):
            return None
        return grad if source_of(grad) in ("live", "rescued") else None

    def reduce_other(self, value: Any) -> object:
        if issubclass(type(value), (type, types.FunctionType)):
            return super().reducer_override(value)
        try:
            reducer = self.dispatch_table.get(type(value))
            return reducer(value) if reducer else value.__reduce_ex__(self.proto)
        except ours(Exception):  # It is a lock, a generator, an open file or the like.
            return self.reduce_unpicklable(value)

    def reduce_unpicklable(self, value: object) -> object:
        raise NotImplementedError


class TensorUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, **providers: Callable[..., object]) -> None:
        """Reads `data`, with `providers` for `tensor_at`, `object_at` and `marshal.loads`."""
        super().__init__(io.BytesIO(data))
        self._providers = providers

    def find_class(self, module: str, name: str) -> object:
        module = RENAMES.get(module, module)
        provided = self._providers.get(name) if module in (__name__, "marshal") else None
        return provided or super().find_class(module, name)
