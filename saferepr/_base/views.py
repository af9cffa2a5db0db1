"""Where a tensor's values lie, apart from the tensor, which may be gone."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from saferepr._base import _torch
from saferepr._base.interrupts import ours

Read = Callable[[int, memoryview], None]

_SPARSE_SPAN = 1 << 20  # A longer span that is mostly gaps is read in parts.
_BLOCK_ELEMENTS = 1 << 20

# A subclass may override these with code of the user's, so they are taken from torch's own class.
_shape, _dtype, device_of, _requires_grad, _is_sparse, _is_nested = (
    getattr(torch.Tensor, name).__get__
    for name in ("shape", "dtype", "device", "requires_grad", "is_sparse", "is_nested")
)


@contextmanager
def plain_torch(keep_grad_mode: bool = False) -> Iterator[None]:
    """Keep the user's modes, subclasses and transforms out of saferepr's own tensor work.

    Hooks do without it, since a signal handler's exception could leave gradients switched off.
    """
    with (
        _torch.NoTorchFunction(),
        torch.set_grad_enabled(keep_grad_mode and torch.is_grad_enabled()),
        _torch.NoTorchDispatch(),
        _torch.NoFuncTorch(),
    ):
        yield


def host_bytes(size: int) -> tuple[torch.Tensor, memoryview]:
    """New CPU memory, as a tensor and as a buffer."""
    with torch.inference_mode(False):
        tensor = torch.empty(size, dtype=torch.uint8, device="cpu")
    return tensor, memoryview((ctypes.c_char * size).from_address(tensor.data_ptr())).cast("B")


def leading_slices(shape: Sequence[int], most: int) -> tuple[slice, ...]:
    """Slices of the first elements: as many whole rows as fit in `most`, or part of one."""
    slices: list[slice] = []
    for size in reversed(shape):
        slices.insert(0, slice(max(1, min(size, most))))
        most //= max(size, 1)
    return tuple(slices)


@dataclass(slots=True, unsafe_hash=True)
class View:
    """A tensor's layout in memory. It never changes, but a frozen dataclass is slow to make."""

    address: int  # It is 0 where there is no memory to point at.
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # A sparse tensor has none.
    device: torch.device
    requires_grad: bool = False
    # Torch keeps these as flags, and leaves the bytes as they are.
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def of_noted(cls, tensor: torch.Tensor) -> View | None:
        """The view of any tensor that has one, sparse ones too. It never touches the storage."""
        if _is_nested(tensor):
            return None
        shape, dtype, device = _shape(tensor), _dtype(tensor), device_of(tensor)
        requires_grad = _requires_grad(tensor)
        try:
            address, strides = _torch.address_of(tensor), torch.Tensor.stride(tensor)
        except ours(RuntimeError):  # It is sparse, stale, or inside a functorch transform.
            is_sparse = _is_sparse(tensor)
            return cls(0, dtype, shape, None, device, requires_grad) if is_sparse else None
        flags = requires_grad, torch.Tensor.is_conj(tensor), torch.Tensor.is_neg(tensor)
        return cls(address, dtype, shape, strides, device, *flags)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> View | None:
        """The view of a dense tensor that has memory of its own, and None for any other."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return None
        if tensor.is_meta or _torch.has_own_dispatch(type(tensor)):
            return None
        if (view := cls.of_noted(tensor)) is None:
            return None
        has_memory = view.address and tensor.untyped_storage().nbytes()
        return view if has_memory or not tensor.numel() else None

    @property
    def is_sparse(self) -> bool:
        return self.strides is None

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def span(self) -> int:
        """The bytes from the first element to the end of the last."""
        if not self.elements:
            return 0
        steps = zip(self.shape, self.strides or (), strict=False)
        return self.itemsize * (1 + sum((size - 1) * stride for size, stride in steps))

    @property
    def has_gaps(self) -> bool:
        return self.span > max(_SPARSE_SPAN, 1.1 * self.elements * self.itemsize)

    def overlaps(self, other: View) -> bool:
        return self.device == other.device and (
            other.address - self.span < self.address < other.address + other.span
        )

    def part(self, *indices: int | slice) -> View:
        """The view of a part. Integers among the indices must be in range, and not negative."""
        address, shape, strides = self.address, [], []
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides or (), strict=True)):
            index = indices[axis] if axis < len(indices) else slice(None)
            if isinstance(index, slice):
                kept = range(size)[index]
                index = kept.start
                shape.append(len(kept))
                strides.append(stride * kept.step)
            address += index * stride * self.itemsize
        return replace(self, address=address, shape=tuple(shape), strides=tuple(strides))

    def blocks(self, most: int = _BLOCK_ELEMENTS) -> Iterator[View]:
        """All the view's elements, in parts that are small enough to load."""
        if self.elements <= most:
            yield self
            return
        axis = self._outermost_axis()
        step = max(1, most // (self.elements // self.shape[axis]))
        for start in range(0, self.shape[axis], step):
            yield from self.part(*[slice(None)] * axis, slice(start, start + step)).blocks(most)

    def _outermost_axis(self) -> int:
        strides = self.strides or ()
        return max(range(len(strides)), key=lambda axis: (self.shape[axis] > 1, strides[axis]))

    def over(self, memory: Any, offset: int = 0) -> torch.Tensor:
        """A CPU tensor like this one, `offset` bytes into the storage `memory`."""
        with torch.inference_mode(False):
            tensor = torch.empty(0, dtype=self.dtype, device="cpu")
            strides = self.strides or ()
            return tensor.set_(memory, offset // self.itemsize, self.shape, strides)

    def with_flags(self, raw: torch.Tensor) -> torch.Tensor:
        """The values for which the bytes in `raw` stand."""
        values = raw.conj().resolve_conj() if self.is_conj else raw
        return values.neg() if self.is_neg else values

    def values(self, read: Read) -> torch.Tensor:
        return self.with_flags(self.load(read))

    def load(self, read: Read) -> torch.Tensor:
        """The view's bytes on the CPU, without regard to its flags."""
        if self.has_gaps:
            with torch.inference_mode(False):
                compact = torch.empty(self.shape, dtype=self.dtype, device="cpu")
            self._load_in_parts(read, compact)
            return compact
        memory, buffer = host_bytes(self.span)
        if self.span:
            read(self.address, buffer)
        return self.over(memory.untyped_storage())

    def _load_in_parts(self, read: Read, target: torch.Tensor) -> None:
        if self.span <= _SPARSE_SPAN:
            target.copy_(self.load(read))
            return
        axis = self._outermost_axis()
        middle = self.shape[axis] // 2
        for half in (slice(middle), slice(middle, None)):
            index = (*[slice(None)] * axis, half)
            self.part(*index)._load_in_parts(read, target[index])
