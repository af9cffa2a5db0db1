"""Keeps an IPC handle for each of the allocator's segments: after a fault it is too late."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from ctypes import Array, c_uint64, create_string_buffer
from dataclasses import dataclass
from time import monotonic

from saferepr import _torch
from saferepr._device import driver
from saferepr._saferepr_untraced import untraced

# The allocator's statistics are slow to read, so once segments stop appearing that is done rarely.
_EAGER_CHECKS = 100
_SECONDS_BETWEEN_CHECKS = 0.01
_MOST_PAGES = 1 << 17


@dataclass(frozen=True)
class Export:
    buffer: int | None  # unique, where addresses are reused
    handle: str | None
    status: int


class Exports:
    def __init__(self, index: int) -> None:
        self.by_address: dict[int, Export] = {}
        self._index = index
        self._attribute = driver.cuda().cuPointerGetAttribute
        self._buffer_of_page: dict[int, int] = {}
        self._counters: object = None
        self._due, self._eager = 0.0, 0
        self._lock = threading.RLock()

    def cover(self, in_use: Mapping[int, int], out: Array[c_uint64]) -> None:
        """Export at once if one of these addresses is in new memory, otherwise now and then.

        `out` is a word of the calling thread's, for the driver's answers.
        """
        known, stale = self._buffer_of_page, monotonic() > self._due
        for page, address in in_use.items():
            if not self._attribute(out, driver.BUFFER_ID, address) and known.get(page) != out[0]:
                known[page], stale = out[0], True
        if stale:
            self.refresh()

    def refresh(self) -> int:
        """Export the segments that are new. Returns how many allocations torch has made."""
        with self._lock:
            self._eager -= 1
            self._due = 0.0 if self._eager > 0 else monotonic() + _SECONDS_BETWEEN_CHECKS
            try:
                stats = _torch.memory_stats(self._index)
                counters = stats["num_device_alloc"], stats["num_device_free"]
                if counters != self._counters:
                    self._counters, self._due, self._eager = counters, 0.0, _EAGER_CHECKS
                    untraced(self._export_all)
            except RuntimeError:  # only torch's own allocator has segments
                self._due = float("inf")
                return 0
            return int(stats["allocation"]["all"]["allocated"])

    def _export_all(self) -> None:
        if len(self._buffer_of_page) > _MOST_PAGES:
            self._buffer_of_page.clear()
        self.by_address = {
            segment["address"]: self._export(segment["address"])
            for segment in _torch.segments()
            if segment["device"] == self._index and not segment["is_expandable"]
        }

    def _export(self, address: int) -> Export:
        buffer, earlier = (
            driver.pointer_attribute(driver.BUFFER_ID, address),
            self.by_address.get(address),
        )
        # A dead context may not answer. Keeping a stale handle is safe: it cannot be opened.
        if earlier and buffer in (earlier.buffer, None):
            return earlier
        handle = create_string_buffer(64)
        with driver.using(self._index) as cuda:
            status = cuda.cuIpcGetMemHandle(handle, c_uint64(address))
        return Export(buffer, None if status else handle.raw.hex(), status)
