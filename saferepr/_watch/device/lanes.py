"""Hands out a device's lanes, one for each pair of a stream and a thread."""

from __future__ import annotations

import threading
from collections.abc import Container
from typing import NamedTuple

from saferepr._watch.device.marks import LANES, Arena, CudaLane

DEFAULT_STREAM = 0


class LaneKey(NamedTuple):
    stream: int
    thread: int
    depth: int = 0


# No thread has this number. Its lane vouches for the default stream where no watched call does.
IDLE = LaneKey(DEFAULT_STREAM, thread=0)


class Lanes:
    def __init__(self, index: int) -> None:
        self.by_key: dict[LaneKey, CudaLane] = {}
        self.arena: Arena | None = None
        self.lock = threading.RLock()
        self._index, self._made = index, 0

    def add(self, key: LaneKey, threads_in_calls: Container[int]) -> CudaLane | None:
        """The lane for `key`, if there is room for one. The device must have a context."""
        with self.lock:
            if key in self.by_key:
                return self.by_key[key]
            self.arena = self.arena or Arena(self._index)
            if not self.arena.pin():
                return None
            if self._made < LANES:
                self._made += 1
                self.by_key[key] = CudaLane(self._index, key.stream, self._made - 1, self.arena)
            elif lane := self._take_back_oldest(key.thread, threads_in_calls):
                lane.stream, self.by_key[key] = key.stream, lane
            return self.by_key.get(key)

    def _take_back_oldest(self, asker: int, threads_in_calls: Container[int]) -> CudaLane | None:
        """A lane can change hands once all its marks have landed."""
        for key in [key for key in self.by_key if key != IDLE]:
            # It is removed first, so that its thread cannot pick it up between the checks.
            lane = self.by_key.pop(key)
            is_unused = key.thread == asker or key.thread not in threads_in_calls
            if is_unused and lane.reached() == lane.issued and not lane.issued % 2:
                return lane
            self.by_key[key] = lane
        return None
