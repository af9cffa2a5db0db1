"""Keeps an IPC handle for each of the allocator's segments: after a fault it is too late."""

from __future__ import annotations

import threading
from ctypes import c_uint64, create_string_buffer
from dataclasses import dataclass

from saferepr._base.platform import may_export_memory
from saferepr._base.state import session
from saferepr._watch.device import driver
from saferepr._watch.device.allocator import Allocator


@dataclass(frozen=True)
class Export:
    buffer: int | None  # The driver's number for it is unique, even where addresses are reused.
    handle: str | None
    status: int


class Exports:
    def __init__(self, index: int) -> None:
        self.by_address: dict[int, Export] = {}
        self.are_allowed = may_export_memory()
        self._index = index
        self._segment_changes: int | None = None
        self._lock = threading.RLock()

    def refresh(self, segment_changes: int) -> None:
        """Export the segments that are new. If this is interrupted, the next call does it."""
        if not self.are_allowed or segment_changes == self._segment_changes:
            return
        with self._lock:
            if (segments := session.part(Allocator).segments(self._index)) is None:
                return
            addresses = [segment["address"] for segment in segments if not segment["is_expandable"]]
            self.by_address = {address: self._export_once(address) for address in addresses}
            self._segment_changes = segment_changes

    def _export_once(self, address: int) -> Export:
        buffer = driver.pointer_attribute(self._index, driver.BUFFER_ID, address)
        earlier = self.by_address.get(address)
        # A dead context may not answer. Keeping a stale handle is safe: it cannot be opened.
        if earlier and buffer in (earlier.buffer, None):
            return earlier
        return export(self._index, address, buffer)


def export(index: int, address: int, buffer: int | None = None) -> Export:
    handle = create_string_buffer(64)
    status = driver.call(index, driver.cuda().cuIpcGetMemHandle, handle, c_uint64(address))
    return Export(buffer, None if status else handle.raw.hex(), status)
