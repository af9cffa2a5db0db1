"""Lanes whose marks the native recorder queues. It gets their addresses, and Python only reads."""

from __future__ import annotations

import ctypes
import threading
from ctypes import addressof, c_size_t, c_uint64, c_void_p

from saferepr._base import _torch
from saferepr._base.contain import contained
from saferepr._base.hooking.untraced import untraced
from saferepr._base.state import session
from saferepr._watch.device import driver
from saferepr._watch.device.allocator import Allocator, EarlierCounts
from saferepr._watch.device.interface import WITNESS_LIMIT, Device, Witness
from saferepr._watch.device.marks import LANES, WITNESS_BLOCKS, Arena, CudaLane

_FUNCTIONS = (
    *("cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuStreamIsCapturing"),
    *("cuMemcpyDtoHAsync_v2", "cuStreamWriteValue32_v2"),
)


# These two are laid out as the structures of the same names in `marks.h`.
class Driver(ctypes.Structure):
    _fields_ = tuple((name, c_void_p) for name in _FUNCTIONS)


class LaneAddresses(ctypes.Structure):
    _fields_ = (
        ("driver", ctypes.POINTER(Driver)),
        ("context", c_void_p),
        ("stream", c_void_p),
        ("word_on_device", c_uint64),
        ("word", c_void_p),
        ("issued", c_void_p),
        ("witnesses", c_void_p),
        ("witness_blocks", c_size_t),
        ("witness_limit", c_size_t),
        ("earlier_allocations", c_void_p),
        ("earlier_segment_changes", c_void_p),
    )


class NativeLane:
    def __init__(self, device: Device, stream: int, word: int, arena: Arena) -> None:
        index, cuda = device.name.index, driver.cuda()
        self.device, self.lane, self._arena = device, CudaLane(index, stream, word, arena), arena
        self._earlier = session.part(Allocator).before_reset[index]
        functions = Driver(*(ctypes.cast(getattr(cuda, name), c_void_p) for name in _FUNCTIONS))
        self._addresses = LaneAddresses(
            driver=ctypes.pointer(functions),
            context=driver.context_of(index),
            stream=stream,
            word_on_device=arena.device_address_of(word),
            word=addressof(ctypes.c_uint32.from_buffer(arena.words, 4 * word)),
            issued=addressof(self.lane.counter),
            witnesses=arena.address,
            witness_blocks=WITNESS_BLOCKS,
            witness_limit=WITNESS_LIMIT,
            earlier_allocations=addressof(self._earlier) + EarlierCounts.allocations.offset,
            earlier_segment_changes=addressof(self._earlier) + EarlierCounts.segment_changes.offset,
        )
        self.address = addressof(self._addresses)

    def prepare_rescue(self) -> bool:
        """Export the segments that have changed. False asks for another call."""
        return untraced(self._has_prepared)

    def _has_prepared(self) -> bool:
        with contained("preparing memory for rescue"):
            return self.device.prepare_rescue() is not None
        return True

    def witness(self, address: int, size: int, offset: int) -> Witness:
        return Witness(address, self._arena.memory[offset : offset + size])


class NativeLanes:
    """The native recorder's lanes, which have arenas of their own and never change hands."""

    def __init__(self) -> None:
        self._arenas: dict[int, Arena] = {}
        self._made, self._lock = 0, threading.RLock()
        _torch.hide_from_dynamo(NativeLane.prepare_rescue)

    def add(self, device: Device, stream: int) -> NativeLane | None:
        with self._lock:
            if (index := device.name.index) not in self._arenas:
                self._arenas[index] = Arena(index)
            if self._made == LANES or not self._arenas[index].pin():
                return None
            self._made += 1
            return NativeLane(device, stream, self._made - 1, self._arenas[index])
