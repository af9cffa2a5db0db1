"""Marks and witnesses on a CUDA device. Runs inside every watched call."""

from __future__ import annotations

import mmap
import threading
from collections.abc import Sequence
from ctypes import addressof, byref, c_char, c_int, c_size_t, c_uint64, c_void_p

from saferepr._device import driver
from saferepr._device.interface import WITNESS_LIMIT, Span, Witness
from saferepr._device.saferepr_exports import Exports

LANES = 4096
_WITNESS_BLOCKS = 16
_WORD = 0xFFFFFFFF
_DEVICE_MAPPED = 2


class Arena:
    """Host memory that the device writes to: blocks of witnesses, then a word for each lane."""

    def __init__(self, index: int) -> None:
        words_at = _WITNESS_BLOCKS * WITNESS_LIMIT
        # Never unregistered: releasing pinned memory on a dead context fails.
        self.memory = memoryview(mmap.mmap(-1, words_at + 4 * LANES))
        self.address = addressof(c_char.from_buffer(self.memory))
        self.words = self.memory[words_at:].cast("I")
        host, mapped = c_void_p(self.address), c_uint64()
        with driver.using(index) as cuda:
            status = cuda.cuMemHostRegister_v2(host, c_size_t(len(self.memory)), _DEVICE_MAPPED)
            status = status or cuda.cuMemHostGetDevicePointer_v2(byref(mapped), host, 0)
        driver.check(status, "host memory could not be pinned")
        self.words_address = mapped.value + words_at
        self.failure: str | None = None
        # For each block, the mark that each lane must pass before the block is free again.
        self._claims: list[dict[CudaLane, int]] = [{} for _ in range(_WITNESS_BLOCKS)]
        self._block = self._used = 0
        self._lock = threading.Lock()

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
    def __init__(self, index: int, stream: int, word: int, arena: Arena, exports: Exports) -> None:
        self.stream, self.issued, self.pages, self.last_used = stream, 0, exports.pages, 0
        # Ready-made arguments: converting them at each call would cost as much as the call.
        self._stream = c_void_p.from_param(stream) if stream else None
        self._word, self._words, self._arena, self._exports = word, arena.words, arena, exports
        self._target = c_uint64.from_param(arena.words_address + 4 * word)
        self._cuda = driver.cuda()
        self._write = self._cuda.cuStreamWriteValue32_v2
        self._context = driver.context_of(index)
        self._out, self._capturing = (c_uint64 * 1)(), (c_int * 1)()
        self._only_device = driver.device_count() == 1
        self._elsewhere = self._trusts_context = False

    def reached(self) -> int:
        return self.issued - ((self.issued - self._words[self._word]) & _WORD)

    def prepare_rescue(self) -> None:
        self._exports.refresh()

    def enter(self, operands: Sequence[Span]) -> list[Witness] | None:
        cuda, stream, elsewhere = self._cuda, self._stream, False
        if not (trusted := self._trusts_context):
            # Autograd's threads have no context, and an operand need not be on the current device.
            cuda.cuCtxGetCurrent(self._out)
            self._elsewhere = elsewhere = self._out[0] != self._context.value
            # With one device, a call in the wrong context fails, so there is no need to ask again.
            self._trusts_context = self._only_device and not elsewhere
            if elsewhere and cuda.cuCtxPushCurrent_v2(self._context):
                return None
        try:
            if stream:  # the default stream cannot be captured
                status = cuda.cuStreamIsCapturing(stream, self._capturing)
                if not status and self._capturing[0]:
                    return None
            self.issued = opening = self.issued + 1 | 1
            witnesses = []
            for address, size in operands:
                arena = self._arena
                if (at := arena.claim(size, self, opening + 1)) is not None and (
                    not cuda.cuMemcpyDtoHAsync_v2(arena.address + at, address, size, stream)
                ):
                    witnesses.append((address, size, arena.memory, at))
            status = self._write(stream, self._target, opening & _WORD, 0)
        finally:
            if elsewhere:
                cuda.cuCtxPopCurrent_v2(self._out)
        if not status or status in driver.STICKY:
            return witnesses
        if trusted:  # a new thread, without a context, may have the number of one that has ended
            self._trusts_context = False
            return self.enter(operands)
        self._arena.failure = f"the driver refused them with error {status}"
        return None

    def leave(self) -> bool:
        self.issued += 1
        closing = self.issued & _WORD
        if self._elsewhere and self._cuda.cuCtxPushCurrent_v2(self._context):
            return False
        # A failure needs no handling: the mark never lands, which is what a fault looks like.
        self._write(self._stream, self._target, closing, 0)
        if self._elsewhere:
            self._cuda.cuCtxPopCurrent_v2(self._out)
        return self._words[self._word] == closing
