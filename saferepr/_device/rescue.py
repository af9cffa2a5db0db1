"""Reads a dead CUDA device's memory: finds what backs an address, and has the reader map it."""

from __future__ import annotations

import bisect
import os
import threading
import time
from ctypes import byref, c_int, c_uint64, c_void_p

from saferepr import _torch
from saferepr._device import driver
from saferepr._device.allocator import Allocator
from saferepr._device.exports import Exports
from saferepr._device.interface import UnreadableError
from saferepr._device.reader import NoSuchGpuError, Reader, ReaderFailedError, ReaderGoneError
from saferepr._state import session

_MOST_TRIES = 3
_SHORTEST_REST_SECONDS = 2.0
_POSIX_FD = 1


class Rescue:
    def __init__(self, index: int, exports: Exports) -> None:
        self._index, self._exports = index, exports
        self._segments: list[_torch.Segment] | None = None
        self._reader: Reader | None = None
        self._failure, self._resting_until = "", 0.0
        self._lock = threading.RLock()

    def segment_of(self, address: int) -> _torch.Segment | None:
        # They are listed once, since a dead device can neither gain a segment nor lose one.
        if self._segments is None and (found := session.part(Allocator).segments(self._index)):
            self._segments = sorted(found, key=lambda segment: segment["address"])
        segments = self._segments or []
        after = bisect.bisect(segments, address, key=lambda segment: segment["address"])
        segment = segments[after - 1] if after else None
        return segment if segment and address < segment["address"] + segment["total_size"] else None

    def read(self, address: int, into: memoryview) -> None:
        if not self._exports.are_allowed:
            raise UnreadableError("rescue is off on Windows and WSL, where it may erase tensors")
        if (segment := self.segment_of(address)) is None:
            obstacle = session.part(Allocator).obstacle
            raise UnreadableError(obstacle or "its memory is not from torch's caching allocator")
        with self._lock:
            if (started := time.monotonic()) < self._resting_until:
                raise UnreadableError(self._failure)
            try:
                self._read_with_retries(segment, address, into)
            except (ReaderGoneError, ReaderFailedError) as error:
                # A list of tensors must not wait for a failing reader once for each of them.
                rest = max(_SHORTEST_REST_SECONDS, 3 * (time.monotonic() - started))
                self._failure, self._resting_until = str(error), time.monotonic() + rest
                raise

    def forget_failure(self) -> None:
        self._resting_until = 0.0

    def _read_with_retries(self, segment: _torch.Segment, address: int, into: memoryview) -> None:
        for tries_left in reversed(range(_MOST_TRIES)):
            try:
                if segment["is_expandable"]:
                    return self._read_chunks(address, into)
                return self._read_segment(segment["address"], address, into)
            except ReaderGoneError:
                if not tries_left:
                    raise

    def _read_segment(self, base: int, address: int, into: memoryview) -> None:
        export = self._exports.by_address.get(base)
        if export is None or export.status in driver.STICKY:
            raise UnreadableError("its memory was not prepared for rescue before the fault")
        if export.handle is None:
            raise UnreadableError(f"no IPC here: {driver.error_text(export.status)}")
        self._running().read(export.handle, address - base, into)

    def _read_chunks(self, address: int, into: memoryview) -> None:
        while into:
            base = driver.pointer_attribute(self._index, driver.MAPPING_BASE, address)
            size = driver.pointer_attribute(self._index, driver.MAPPING_SIZE, address)
            if base is None or size is None:
                raise UnreadableError("the driver cannot share this expandable segment")
            if not (self._reader and self._reader.is_ready and str(base) in self._reader.chunks):
                descriptor = self._export_chunk(base)
                try:
                    self._running().open_chunk(str(base), descriptor, size)
                finally:
                    os.close(descriptor)
            length = base + size - address
            self._running().read(str(base), address - base, into[:length])
            address, into = address + length, into[length:]

    def _export_chunk(self, base: int) -> int:
        cuda, chunk, descriptor = driver.cuda(), c_uint64(), c_int()
        retain, share = cuda.cuMemRetainAllocationHandle, cuda.cuMemExportToShareableHandle
        status = driver.call(self._index, retain, byref(chunk), c_void_p(base)) or driver.call(
            self._index, share, byref(descriptor), chunk, _POSIX_FD, c_uint64(0)
        )
        driver.check(status, "no IPC here")
        return descriptor.value

    def _running(self) -> Reader:
        if not (self._reader and self._reader.is_ready):
            if self._reader:
                self._reader.close()
            try:
                return self._start_reader("GPU")
            except NoSuchGpuError:
                return self._start_reader("MIG")
        return self._reader

    def _start_reader(self, prefix: str) -> Reader:
        self._reader = Reader()
        self._reader.start(driver.uuid(self._index), prefix)
        return self._reader
