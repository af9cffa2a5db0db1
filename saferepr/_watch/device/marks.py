"""Marks and witnesses on a CUDA device. This runs inside every watched call."""

from __future__ import annotations

import mmap
import threading
from collections.abc import Callable, Sequence
from ctypes import addressof, byref, c_char, c_int, c_size_t, c_uint64, c_void_p

from saferepr._watch.device import driver
from saferepr._watch.device.interface import WITNESS_LIMIT, Span, Witness

LANES = 4096
WITNESS_BLOCKS = 16
_WORD = 0xFFFFFFFF
_DEVICE_MAPPED = 2


class Arena:
    """Host memory that the device writes to: blocks of witnesses, then a word for each lane."""

    def __init__(self, index: int) -> None:
        words_at = WITNESS_BLOCKS * WITNESS_LIMIT
        self.memory = memoryview(mmap.mmap(-1, words_at + 4 * LANES))
        self.address = addressof(c_char.from_buffer(self.memory))
        self.words = self.memory[words_at:].cast("I")
        self.failure: str | None = None
        self._index, self._words_at, self._device_address = index, words_at, c_uint64()
        # For each block, this holds the mark that each lane must pass before it is free again.
        self._claims: list[dict[CudaLane, int]] = [{} for _ in range(WITNESS_BLOCKS)]
        self._block = self._used = 0
        # From Python 3.14 an interrupt can leave it held, which must not hang the same thread.
        self._lock = threading.RLock()

    def pin(self) -> bool:
        """Whether the device can write to it. If this is interrupted, it can be called again."""
        if not (self._device_address.value or self.failure):
            cuda, host, size = driver.cuda(), c_void_p(self.address), c_size_t(len(self.memory))
            # It is never unregistered: releasing pinned memory on a dead context fails.
            refusal = driver.call(
                self._index, cuda.cuMemHostRegister_v2, host, size, _DEVICE_MAPPED
            )
            out = byref(self._device_address)
            if status := driver.call(self._index, cuda.cuMemHostGetDevicePointer_v2, out, host, 0):
                cause = driver.error_text(refusal or status)
                self.failure = f"host memory could not be pinned: {cause}"
        return bool(self._device_address.value)

    def device_address_of(self, word: int) -> int:
        return self._device_address.value + self._words_at + 4 * word

    def claim(self, size: int, lane: CudaLane, until: int) -> int | None:
        """The offset of room for a witness, if there is any."""
        with self._lock:
            if self._used + size > WITNESS_LIMIT and not self._open_a_free_block():
                return None
            offset = self._block * WITNESS_LIMIT + self._used
            self._used += size + -size % 64
            self._claims[self._block][lane] = until
            return offset

    def _open_a_free_block(self) -> bool:
        for block, claims in enumerate(self._claims):
            if all(lane.reached() >= until for lane, until in claims.items()):
                claims.clear()
                self._block, self._used = block, 0
                return True
        return False


class CudaLane:
    def __init__(self, index: int, stream: int, word: int, arena: Arena) -> None:
        self.stream, self._is_open = stream, False
        self.counter = c_uint64()  # It lies where the native recorder can count too.
        self._index, self._word, self._arena = index, word, arena
        self._target = arena.device_address_of(word)
        self._cuda, self._context = driver.cuda(), driver.context_of(index).value
        self._current_context, self._capturing = (c_uint64 * 1)(), (c_int * 1)()

    @property
    def issued(self) -> int:
        return self.counter.value

    def reached(self) -> int:
        word, issued = self._arena.words[self._word], self.counter.value
        return issued - ((issued - word) & _WORD)

    def enter(self, operands: Sequence[Span]) -> list[Witness] | None:
        if self.stream:  # The default stream cannot be captured.
            status = self._call(self._cuda.cuStreamIsCapturing, self.stream, self._capturing)
            if not status and self._capturing[0]:
                return None
        self.counter.value, self._is_open = (self.issued + 1) | 1, True
        witnesses = [found for operand in operands if (found := self._witness(operand))]
        if (status := self._mark(self.issued)) and status not in driver.STICKY:
            self._arena.failure = f"the driver refused them with error {status}"
            return None
        return witnesses

    def leave(self) -> None:
        if self._is_open:
            self.counter.value += self.issued % 2
            # A failure needs no handling: the mark never lands, which is what a fault looks like.
            self._mark(self.issued)
            self._is_open = False

    def _witness(self, operand: Span) -> Witness | None:
        arena, (address, size) = self._arena, operand
        if (at := arena.claim(size, self, self.issued + 1)) is None:
            return None
        copy = self._cuda.cuMemcpyDtoHAsync_v2
        failed = self._call(copy, arena.address + at, address, size, self.stream)
        return None if failed else Witness(address, arena.memory[at : at + size])

    def _mark(self, number: int) -> int:
        write = self._cuda.cuStreamWriteValue32_v2
        return self._call(write, self.stream, self._target, number & _WORD, 0)

    def _call(self, function: Callable[..., int], *args: object) -> int:
        """Call the driver in the lane's context, which this thread need not have as its own."""
        self._cuda.cuCtxGetCurrent(self._current_context)
        if self._current_context[0] == self._context:
            return function(*args)
        return driver.call(self._index, function, *args)
