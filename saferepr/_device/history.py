"""The age of an allocation, from the allocator's history, which the user may also want."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from saferepr import _torch
from saferepr._contain import contained

# The host runs about a thousand launches past a fault, and a block takes up to three entries.
ENTRIES = 20_000


def now_us() -> int:
    return time.time_ns() // 1000


class Recording:
    """Whose history the allocator is recording. A user's own use of it always wins."""

    def __init__(self) -> None:
        self.ours = False
        self.unbroken_since = 0
        self._wanted = self._switching = self._hooked = False

    def start(self) -> None:
        self._wanted = True
        if not self._hooked:
            self._hooked = True
            for name in _torch.HISTORY_SWITCHES:
                setattr(torch._C, name, self._yielding(getattr(torch._C, name)))
        if not _torch.history_is_on():
            self._switch(on=True)

    def stop(self) -> None:
        self._wanted = False
        if self.ours:
            self._switch(on=False)

    def _switch(self, *, on: bool) -> None:
        self._switching, self.ours = True, False
        try:
            if on:
                _torch.start_history(ENTRIES)
            else:
                _torch.stop_history()
            self.ours = on
        except RuntimeError:
            pass  # only torch's own allocator has a history
        finally:
            self._switching, self.unbroken_since = False, now_us()

    def _yielding(self, switch: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(switch)
        def switch_for_user(*args: Any, **kwargs: Any) -> Any:
            if self._switching:
                return switch(*args, **kwargs)
            with contained():
                if self.ours:
                    self._switch(on=False)
            try:
                return switch(*args, **kwargs)
            finally:
                self.unbroken_since = now_us()
                with contained():
                    if self._wanted:
                        self.start()

        return switch_for_user


recording = Recording()


class Ages:
    """When each block of a dead device was last allocated."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._allocated_at: dict[int, int] = {}
        self._complete_since = float("inf")
        self._read_at = 0
        self._allocations: int | None = None

    def allocated_before(self, address: int, time_us: int) -> bool | None:
        self.update()
        allocated_at = self._allocated_at.get(address)
        if allocated_at is not None and allocated_at >= time_us:
            return False
        return True if self._complete_since <= time_us else None

    def update(self) -> None:
        """Cached blocks are still handed out after a fault, so the history keeps growing."""
        try:
            allocations = _torch.memory_stats(self._index)["allocation"]["all"]["allocated"]
            if allocations == self._allocations:
                return
            entries = _torch.history(self._index)
        except RuntimeError:
            return
        times = [(e["addr"], e.get("time_us", 0)) for e in entries if e["action"] == "alloc"]
        if recording.ours and len(entries) < ENTRIES:
            since: float = recording.unbroken_since
        elif times and times[0][1] and _torch.history_is_on():
            since = max(times[0][1], recording.unbroken_since)
        else:
            since = float("inf")
        if since > self._read_at:  # otherwise this reading overlaps the last
            self._complete_since = since
        self._allocated_at.update(times)
        self._allocations, self._read_at = allocations, now_us()
