"""Reads a dead CUDA device's memory: finds what backs an address, and has the reader map it."""

from __future__ import annotations

import bisect
import functools
import os
import sys
import threading
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from saferepr import _torch
from saferepr._device import driver
from saferepr._device.interface import UnreadableError
from saferepr._device.reader import Reader, ReaderFailedError, ReaderGoneError
from saferepr._device.saferepr_exports import Exports

_MOST_READERS = 3
_POSIX_FD = 1


class Rescue:
    def __init__(self, index: int, exports: Exports) -> None:
        self._index, self._exports = index, exports
        self._reader: Reader | None = None
        self._readers_started = 0
        self._failure: str | None = None
        self._lock = threading.RLock()

    @functools.cached_property
    def _segments(self) -> list[dict[str, Any]]:
        """A dead device can neither gain a segment nor lose one."""
        try:
            found = [s for s in _torch.segments() if s["device"] == self._index]
        except RuntimeError:  # only torch's own allocator has segments
            found = []
        return sorted(found, key=lambda segment: segment["address"])

    def segment_of(self, address: int) -> dict[str, Any] | None:
        after = bisect.bisect(self._segments, address, key=lambda segment: segment["address"])
        segment = self._segments[after - 1] if after else None
        return segment if segment and address < segment["address"] + segment["total_size"] else None

    def read(self, address: int, into: memoryview) -> None:
        segment = self.segment_of(address)
        if segment is None:
            raise UnreadableError("its memory is not from torch's caching allocator")
        with self._lock:
            while self._failure is None:
                try:
                    if segment.get("is_expandable"):
                        return self._read_chunks(address, into)
                    return self._read_segment(segment["address"], address, into)
                except ReaderGoneError as error:
                    self._drop_reader()
                    if self._readers_started >= _MOST_READERS:
                        self._failure = str(error)
                except ReaderFailedError as error:
                    self._drop_reader()
                    self._failure = str(error)
                except KeyboardInterrupt:  # an answer may be on its way
                    self._drop_reader()
                    raise
            raise UnreadableError(self._failure)

    def _read_segment(self, base: int, address: int, into: memoryview) -> None:
        export = self._exports.by_address.get(base)
        if export is None or export.status in driver.STICKY:
            raise UnreadableError("its memory was not prepared for rescue before the fault")
        if export.handle is None:
            raise UnreadableError(f"no IPC here: {driver.error_text(export.status)}")
        self._running().read(export.handle, address - base, into)

    def _read_chunks(self, address: int, into: memoryview) -> None:
        while into:
            with driver.using(self._index):
                base = driver.pointer_attribute(driver.MAPPING_BASE, address)
                size = driver.pointer_attribute(driver.MAPPING_SIZE, address)
            if base is None or size is None or sys.platform == "win32":
                raise UnreadableError("the driver cannot share this expandable segment")
            if self._reader is None or str(base) not in self._reader.chunks:
                descriptor = self._export_chunk(base)
                try:
                    self._running().open_chunk(str(base), descriptor, size)
                finally:
                    os.close(descriptor)
            length = base + size - address
            self._running().read(str(base), address - base, into[:length])
            address, into = address + length, into[length:]

    def _export_chunk(self, base: int) -> int:
        chunk, descriptor = c_uint64(), c_int()
        with driver.using(self._index) as cuda:
            status = cuda.cuMemRetainAllocationHandle(byref(chunk), c_void_p(base))
            status = status or cuda.cuMemExportToShareableHandle(
                byref(descriptor), chunk, _POSIX_FD, c_uint64(0)
            )
        driver.check(status, "no IPC here")
        return descriptor.value

    def _running(self) -> Reader:
        if self._reader is None:
            self._readers_started += 1
            self._reader = Reader(driver.uuid(self._index))
        return self._reader

    def _drop_reader(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None
