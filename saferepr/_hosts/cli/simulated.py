"""The demo's device: host memory that freezes at a fault and reports it late, as a GPU does.

What faults is decided by torch's CPU kernels, never by saferepr's table.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from saferepr._base import _torch
from saferepr._base.state import session
from saferepr._watch.device.devices import Devices
from saferepr._watch.device.interface import Health, Span, UnreadableError, Witness

NAME = "sim"
_ASSERT = "device-side assert triggered"
_VIEWS = ("view", "as_strided", "_reshape_alias", "unfold")
_SET = "set_.source_Storage_storage_offset"
_LEFTOVER = 0xCD


class SimulatedLane:
    stream = 0

    def __init__(self, device: SimulatedDevice) -> None:
        self._device, self.issued, self._reached = device, 0, 0

    def reached(self) -> int:
        return self._reached

    def enter(self, operands: Sequence[Span]) -> list[Witness]:
        self._mark((self.issued + 1) | 1)
        return [Witness(s.address, memoryview(bytearray(ctypes.string_at(*s)))) for s in operands]

    def leave(self) -> None:
        self._mark(self.issued + self.issued % 2)

    def _mark(self, number: int) -> None:
        self.issued = number
        if self._device.frozen is None:
            self._reached = number


class SimulatedDevice:
    marks_failure: str | None = None
    has_asserted = True  # It dies of nothing else.

    def __init__(self) -> None:
        from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

        _setup_privateuseone_for_python_backend(NAME)
        self.name = torch.device(NAME, 0)
        self.error: str | None = None
        self.frozen: list[torch.UntypedStorage] | None = None
        self._lane = SimulatedLane(self)
        self._memory: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._allocations: list[Span] = []
        self._register_kernels()
        session.part(Devices).known[self.name] = self

    def health(self, wait: float = 0.0) -> Health:
        if self.frozen is None:
            return Health.HEALTHY
        self.error = _ASSERT
        return Health.DEAD

    def is_capturing(self) -> bool:
        return False

    def lane(self, threads_in_calls: Container[int], depth: int = 0) -> SimulatedLane:
        return self._lane

    def prepare_rescue(self) -> int:
        return len(self._allocations)

    def passed_unwatched(self, stream: int) -> None:
        return None

    def vouched_for(self, moment: int) -> int:
        return moment

    def stream_of(self, address: int) -> int:
        return self._lane.stream

    def allocated_before(self, address: int, moment: int) -> bool:
        return not any(0 <= address - start < size for start, size in self._allocations[moment:])

    def was_allocated(self, span: object, since: int, until: int | None) -> None:
        return None

    def is_in_private_pool(self, address: int) -> bool:
        return False

    def rescue(self, address: int, into: memoryview) -> None:
        for memory in self.frozen or ():
            if 0 <= address - memory.data_ptr() <= memory.nbytes() - len(into):
                into[:] = ctypes.string_at(address, len(into))
                return
        raise UnreadableError("its memory did not exist at the fault")

    def keep(self, spans: object) -> None:
        """Do nothing, since this device gives up no memory."""

    def retry_rescue(self) -> None:
        """Do nothing, since this device's rescue never fails for a passing reason."""

    def _register_kernels(self) -> None:
        cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

        def cpu_kernel(name: str) -> Any:
            kernel: Any = torch.library.get_kernel(f"aten::{name}", "CPU")
            return lambda *args, **kwargs: kernel.call_boxed(cpu, *args, **kwargs)

        self._set = cpu_kernel(_SET)
        self._libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        everything, aten = self._libraries
        everything.fallback(self._launch, "PrivateUse1")
        aten.impl("_copy_from", self._copy, "PrivateUse1")
        for name in (*_VIEWS, _SET):
            aten.impl(name, cpu_kernel(name), "PrivateUse1")

    def _wait(self) -> None:
        if self.frozen is not None:
            raise RuntimeError(f"CUDA error: {_ASSERT}")

    def _copy(self, source: torch.Tensor, target: torch.Tensor, _: bool = False) -> torch.Tensor:
        if source.device != target.device:
            self._wait()
        self._on_host(target).copy_(self._on_host(source))
        return target

    def _launch(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._compute(operator, args, kwargs)
        except (IndexError, RuntimeError):
            if self.frozen is not None:
                raise
            # Memory that is freed from now on keeps its bytes.
            self.frozen = list(self._memory.values())
        try:
            return self._compute(operator, args, kwargs)
        except Exception:  # It fails on zeros too, so the host would have raised it.
            self.frozen = None
            raise

    def _compute(self, operator: Any, args: Any, kwargs: Any) -> Any:
        given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        hosts = {id(tensor): self._on_host(tensor) for tensor in given}
        args, kwargs = tree_map_only(torch.Tensor, lambda t: hosts[id(t)], (args, kwargs))
        result = operator(*args, **{**kwargs, "device": "cpu"} if "device" in kwargs else kwargs)
        if isinstance(result, (bool, int, float)):
            self._wait()
        originals = {id(hosts[id(tensor)]): tensor for tensor in given}
        for tensor in given:
            if tensor.shape != hosts[id(tensor)].shape:  # It is an out= argument that was resized.
                self._place(hosts[id(tensor)], tensor)
        return tree_map_only(
            torch.Tensor,
            lambda t: originals[id(t)] if id(t) in originals else self._place(t),
            result,
        )

    def _on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor's memory as a CPU tensor, or scratch zeros once only shapes matter."""
        if tensor.device != self.name:
            return tensor
        memory = vars(tensor.untyped_storage())["host"]
        if self.frozen is not None:
            memory = torch.zeros(memory.nbytes(), dtype=torch.uint8, device="cpu").untyped_storage()
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(memory, *geometry)

    def _place(self, host: torch.Tensor, tensor: torch.Tensor | None = None) -> torch.Tensor:
        if tensor is None:
            tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
        memory = host.untyped_storage()
        if self.frozen is not None:
            ctypes.memset(memory.data_ptr(), _LEFTOVER, memory.nbytes())
        storage = _torch.storage_at(memory.data_ptr(), self.name, memory.nbytes())
        storage.host = self._memory[memory.data_ptr()] = memory
        self._allocations.append(Span(memory.data_ptr(), memory.nbytes()))
        self._set(tensor, storage, host.storage_offset(), host.shape, host.stride())
        return tensor
