"""Keeps an IPC handle for each of the allocator's segments: after a fault it is too late."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from ctypes import c_uint64, create_string_buffer
from dataclasses import dataclass
from time import time_ns

import torch

from saferepr import _torch
from saferepr._device import driver
from saferepr._device.interface import Pages
from saferepr._saferepr_untraced import untraced

# The allocator's statistics are slow to read, so once segments stop appearing that is done rarely.
_EAGER_CHECKS = 100
_NS_BETWEEN_CHECKS = 10_000_000
_NEVER = 1 << 63


@dataclass(frozen=True)
class Export:
    buffer: int | None  # unique, where addresses are reused
    handle: str | None
    status: int


class Exports:
    def __init__(self, index: int) -> None:
        self.by_address: dict[int, Export] = {}
        self.pages = Pages()
        self._index = index
        self._counters: object = None
        self._eager = 0
        # Then the faulting launch itself raises, and there is no second chance after it.
        self._blocking = os.environ.get("CUDA_LAUNCH_BLOCKING", "0") != "0"
        self._lock = threading.RLock()

    def expect_reuse_after_empty_cache(self) -> None:
        """Addresses come back, so a known page may then lie in a new segment."""
        for name in _torch.CACHE_EMPTIERS:
            if empty_cache := getattr(torch._C, name, None):
                setattr(torch._C, name, self._forgetting_pages(empty_cache))

    def _forgetting_pages(self, empty_cache: Callable[[], None]) -> Callable[[], None]:
        @functools.wraps(empty_cache)
        def empty_and_forget() -> None:
            empty_cache()
            self.pages.clear()

        return empty_and_forget

    def refresh(self) -> int:
        """Export the segments that are new. Returns how many allocations torch has made."""
        with self._lock:
            self._eager -= 1
            always = self._eager > 0 or self._blocking
            self.pages.due = 0 if always else time_ns() + _NS_BETWEEN_CHECKS
            try:
                stats = _torch.memory_stats(self._index)
                counters = stats["num_device_alloc"], stats["num_device_free"]
                if counters != self._counters:
                    self._counters, self.pages.due, self._eager = counters, 0, _EAGER_CHECKS
                    untraced(self._export_all)
            except RuntimeError:  # only torch's own allocator has segments
                self.pages.due = _NEVER
                return 0
            return int(stats["allocation"]["all"]["allocated"])

    def _export_all(self) -> None:
        self.pages.clear()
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
