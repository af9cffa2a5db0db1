"""A CUDA device."""

from __future__ import annotations

import threading
import time

import torch

from saferepr import _torch
from saferepr._device import driver
from saferepr._device.history import Ages, now_us
from saferepr._device.interface import Health, UnreadableError
from saferepr._device.rescue import Rescue
from saferepr._device.saferepr_exports import Exports
from saferepr._device.saferepr_marks import LANES, Arena, CudaLane
from saferepr._saferepr_untraced import untraced

_DEFAULT_STREAM = 0


class CudaDevice:
    def __init__(self, index: int) -> None:
        self.name = torch.device("cuda", index)
        self.error: str | None = None
        self.watched = False
        self._index = index
        self._exports = Exports(index)
        self._rescue, self._ages = Rescue(index, self._exports), Ages(index)
        self._arena: Arena | None = None
        self._arena_failure: str | None = None
        self._lanes: dict[tuple[int, int], CudaLane | None] = {}
        self._lock = threading.RLock()
        self._tick_lane: CudaLane | None = None
        self._tick_times: dict[int, int] = {}  # by closing mark
        self._last_tick = (0, 0, 0)  # time, allocations, marks on the default stream
        self._allocations_marked = 0

    @property
    def marks_failure(self) -> str | None:
        return self._arena.failure if self._arena else self._arena_failure

    def health(self, wait: float = 0.0) -> Health:
        if self.error is not None:
            return Health.DEAD
        deadline, pause = time.monotonic() + wait, 1e-5
        with driver.using(self._index) as cuda:
            if self.is_capturing() or driver.is_capturing(_DEFAULT_STREAM):
                return Health.BUSY
            if self.watched:
                self._exports.refresh()  # the last chance, if this query is what meets the error
            while (status := cuda.cuStreamQuery(None)) == driver.NOT_READY:
                if time.monotonic() >= deadline:
                    return Health.BUSY
                time.sleep(pause := min(2 * pause, 0.005))
        if status not in driver.STICKY:
            return Health.BUSY if status else Health.HEALTHY
        self.error = driver.error_text(status)
        self._ages.update()  # before later allocations push the fault out of the history
        return Health.DEAD

    def is_capturing(self) -> bool:
        stream = _torch.raw_stream(self._index)
        if stream == _DEFAULT_STREAM:
            return False
        with driver.using(self._index):
            return driver.is_capturing(stream)

    def lane(self, thread: int) -> CudaLane | None:
        key = _torch.raw_stream(self._index), thread
        return self._lanes.get(key) or untraced(self._new_lane, key)

    def _new_lane(self, key: tuple[int, int]) -> CudaLane | None:
        with self._lock:
            if self._arena_failure or len(self._lanes) == LANES:
                return None
            if self._arena is None:
                if not driver.has_context(self._index) or self.is_capturing():
                    return None
                try:
                    self._arena = Arena(self._index)
                    self._exports.expect_reuse_after_empty_cache()
                except UnreadableError as error:
                    self._arena_failure = str(error)
                    return None
            lane = CudaLane(self._index, key[0], len(self._lanes), self._arena, self._exports)
            self._lanes[key] = lane
            if lane.stream != _DEFAULT_STREAM and not self.is_capturing():
                self._mark_default_stream(now_us())  # or nothing would vouch for the weights
            return lane

    def tick(self) -> None:
        """Do for a program that makes no watched call what those calls would have done."""
        allocations = self._exports.refresh()
        lanes = [
            lane for lane in list(self._lanes.values()) if lane and lane is not self._tick_lane
        ]
        marks = sum(lane.issued for lane in lanes if lane.stream == _DEFAULT_STREAM)
        then, allocations_then, marks_then = self._last_tick
        self._last_tick = now_us(), allocations, marks
        if marks == marks_then and allocations_then > self._allocations_marked:
            self._allocations_marked = allocations_then
            # Vouches only for the last tick: a newer block's kernel may not be queued yet.
            self._mark_default_stream(then)

    def _mark_default_stream(self, passed_us: int) -> None:
        self._tick_lane = lane = self._tick_lane or self._new_lane((_DEFAULT_STREAM, 0))
        with self._lock, driver.using(self._index):
            if lane and not driver.is_capturing(0) and lane.enter(()) is not None:
                lane.leave()
                reached = lane.reached()
                kept = {mark: at for mark, at in self._tick_times.items() if mark >= reached - 1}
                self._tick_times = {**kept, lane.issued: passed_us}

    def passed_unwatched(self, stream: int) -> int:
        reached = self._tick_lane.reached() if self._tick_lane and stream == _DEFAULT_STREAM else 0
        return max((at for mark, at in self._tick_times.items() if mark <= reached), default=0)

    def stream_of(self, address: int) -> int | None:
        segment = self._rescue.segment_of(address)
        return segment["stream"] if segment else None

    def allocated_before(self, address: int, time_us: int) -> bool | None:
        return self._ages.allocated_before(address, time_us)

    def rescue(self, address: int, into: memoryview) -> None:
        self._rescue.read(address, into)
