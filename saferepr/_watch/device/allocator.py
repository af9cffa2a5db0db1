"""Asks torch's caching allocator, where that is safe.

Every question takes the allocator's lock without letting go of the GIL. That deadlocks with a
thread that holds the lock and wants the GIL, as one does in a memory pool that calls Python.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from saferepr._base import _torch
from saferepr._base.contain import contained
from saferepr._base.hooking.patches import Patches
from saferepr._base.private_names import RESCUE
from saferepr._base.state import session
from saferepr._base.threads import is_the_programs

_patches = Patches()


@dataclass(frozen=True)
class Counts:
    """The allocator's counts. The first two never go down, and so order events with no clock."""

    allocations: int
    segment_changes: int
    live_blocks: int


class EarlierCounts(ctypes.Structure):
    """The counts from before the statistics were last reset, for the native recorder to read."""

    _fields_ = (("allocations", ctypes.c_int64), ("segment_changes", ctypes.c_int64))


class Allocator:
    def __init__(self) -> None:
        self._has_custom_pool = False
        # No pool is made between the check for one and the question.
        self._lock = threading.RLock()
        self.before_reset: dict[int, EarlierCounts] = defaultdict(EarlierCounts)

    @functools.cached_property
    def is_torchs_own(self) -> bool:
        """Whether the allocator has segments and a history. Ask only once CUDA has started."""
        return torch.cuda.get_allocator_backend() == "native"

    @functools.cached_property
    def _missing_name(self) -> str | None:
        return RESCUE.missing()

    @property
    def obstacle(self) -> str | None:
        """Why this thread cannot ask now."""
        if not self.is_torchs_own:
            return "its memory is not from torch's caching allocator"
        if self._missing_name:
            return f"this release of torch lacks {self._missing_name}"
        may_call_python = self._has_custom_pool or "torch.cuda._sanitizer" in sys.modules
        if may_call_python and not _is_the_only_thread():
            return "a custom memory pool makes it unsafe to ask torch's allocator among threads"
        return None

    def counts(self, index: int) -> Counts | None:
        with self._lock:
            return None if self.obstacle else self._read_counts(index)

    def segments(self, index: int) -> list[_torch.Segment] | None:
        with self._lock:
            return None if self.obstacle else [s for s in _torch.segments() if s["device"] == index]

    def history(self, index: int) -> list[_torch.HistoryEntry]:
        with self._lock:
            return [] if self.obstacle else _torch.history(index)

    def beware_of_custom_pool(self) -> None:
        with self._lock:
            self._has_custom_pool = True

    def _read_counts(self, index: int) -> Counts:
        stats, earlier = _torch.memory_stats(index), self.before_reset[index]
        return Counts(
            earlier.allocations + stats["allocation"]["all"]["allocated"],
            earlier.segment_changes + stats["num_device_alloc"] + stats["num_device_free"],
            stats["allocation"]["all"]["current"],
        )

    def carry_counts_over_reset(self, index: int) -> None:
        """Keep the counts. The reset itself takes the lock under the GIL, so this is safe."""
        if self.is_torchs_own:
            counts, earlier = self._read_counts(index), self.before_reset[index]
            earlier.allocations, earlier.segment_changes = (
                counts.allocations,
                counts.segment_changes,
            )


def _is_the_only_thread() -> bool:
    """Whether the program has no other. saferepr's and debuggers' never enter the allocator."""
    threads = [*filter(is_the_programs, threading.enumerate())]
    if _torch.backward_task() >= 0:  # The thread that called backward is waiting for this one.
        return len(threads) == 1
    return [thread.ident for thread in threads] == [threading.get_ident()]


def start_following() -> None:
    """Notice the pools that the program makes, and its resets of the statistics."""
    pool, is_late = torch.cuda.MemPool, torch.cuda.is_initialized() and not _patches
    # A pool that exists already does not tell what its allocator is.
    if is_late and pool in map(type, gc.get_referrers(pool)):
        session.part(Allocator).beware_of_custom_pool()
    _patches.wrap(pool, "__init__", _noticing_custom_allocators)
    for name in _torch.STATISTICS_RESETS:
        _patches.wrap(torch._C, name, _carrying_counts)


def stop_following() -> None:
    _patches.undo()


def _noticing_custom_allocators(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def init(pool: object, allocator: object = None, *args: Any, **kwargs: Any) -> None:
        if allocator is not None:
            session.part(Allocator).beware_of_custom_pool()
        initialise(pool, allocator, *args, **kwargs)

    _torch.hide_from_dynamo(init)
    return init


def _carrying_counts(reset: Callable[[int], None]) -> Callable[[int], None]:
    @functools.wraps(reset)
    def carry_and_reset(index: int) -> None:
        with contained(RESCUE.title):
            if torch.cuda.is_initialized() and index in range(torch.cuda.device_count()):
                session.part(Allocator).carry_counts_over_reset(index)
        reset(index)

    _torch.hide_from_dynamo(carry_and_reset)
    return carry_and_reset
