"""The age of an allocation, from the allocator's history, which the user may also want.

An age is a place in the order of allocations. The history's times are not used: torch derives them
from the wall clock, so they are wrong after that has been stepped.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable
from typing import Any

import torch

from saferepr._base import _torch
from saferepr._base.contain import contained
from saferepr._base.hooking.patches import Patches
from saferepr._base.private_names import AGES
from saferepr._base.state import session
from saferepr._watch.device.allocator import Allocator
from saferepr._watch.device.interface import Span

# The host runs about a thousand launches past a fault, and a block takes up to three entries.
_FEWEST_ENTRIES = 20_000
# One launch of an optimizer has a block for each of many parameters, so large models need more.
_ENTRIES_PER_BLOCK, _MOST_ENTRIES = 16, 2_000_000
_MOST_READINGS = 5

_patches = Patches()


class Recording:
    """The switch of the allocator's history. A user's own use of it always wins."""

    def __init__(self) -> None:
        self.may_have_gaps = self.has_begun = False
        self._entries = _FEWEST_ENTRIES
        self._is_ours = self._is_wanted = self._is_switching = False

    def start(self) -> None:
        self._is_wanted = self.has_begun = True
        if session.part(Allocator).obstacle:
            return
        for name in _torch.HISTORY_SWITCHES:
            _patches.wrap(torch._C, name, _yielding_to_the_user)
        if not _torch.history_is_on():
            self._switch(on=True)

    def stop(self) -> None:
        self._is_wanted = False
        if self._is_ours and not session.part(Allocator).obstacle:
            self._switch(on=False)
        if not self._is_ours:
            _patches.undo()

    def make_room(self, live_blocks: int) -> None:
        """Enlarge the history to suit the model. Torch can do that only by starting it anew."""
        wanted = min(_ENTRIES_PER_BLOCK * live_blocks, _MOST_ENTRIES)
        if self._is_ours and wanted > self._entries:
            self._entries = min(2 * wanted, _MOST_ENTRIES)
            for ages in list(session.part(AgesByDevice).values()):
                ages.update()
            self._switch(on=True)

    def _switch(self, *, on: bool) -> None:
        try:
            self._is_switching, self._is_ours, self.may_have_gaps = True, on, False
            if on:
                _torch.start_history(self._entries)
            else:
                _torch.stop_history()
        finally:
            self._is_switching = False

    def hand_over(self, switch: Callable[[], object], skips_allocations: bool) -> object:
        """Let the user turn it on or off as if saferepr had never done so."""
        if self._is_switching or not (self._is_wanted or self._is_ours):
            return switch()
        with contained(AGES.title):
            if self._is_ours:
                self._switch(on=False)
            # A history that is resized while it runs does not keep its entries in one piece.
            self.may_have_gaps = skips_allocations or _torch.history_is_on()
        try:
            return switch()
        finally:
            with contained(AGES.title):
                if self._is_wanted:
                    self.start()


def _yielding_to_the_user(switch: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(switch)
    def switch_for_user(*args: Any, **kwargs: Any) -> object:
        skips = any(type(given) is list and "alloc" in given for given in (*args, *kwargs.values()))
        return session.part(Recording).hand_over(functools.partial(switch, *args, **kwargs), skips)

    _torch.hide_from_dynamo(switch_for_user)
    return switch_for_user


class Ages:
    """The latest allocations of a device. They are read once it is dead."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._total = 0
        self._latest: list[Span] = []
        self._bounds_since: dict[int, list[int]] = {}

    def allocated_before(self, address: int, allocations: int) -> bool | None:
        """Whether the memory at `address` was last handed out among the first `allocations`."""
        if not self.update():
            return None
        if allocations not in self._bounds_since:
            first = max(0, len(self._latest) - (self._total - allocations))
            self._bounds_since[allocations] = _bounds_of(self._latest[first:])
        if bisect.bisect(self._bounds_since[allocations], address) % 2:
            return False
        return True if self._total - allocations <= len(self._latest) else None

    def was_allocated(self, span: Span, since: int, until: int | None) -> bool | None:
        if not self.update() or (first := len(self._latest) - (self._total - since)) < 0:
            return None
        between = self._latest[first:][: None if until is None else until - since]
        return any(at - span.size < span.address < at + size for at, size in between)

    def update(self) -> bool:
        """Catch up, since cached blocks are still handed out after a fault. False if it cannot."""
        allocator = session.part(Allocator)
        for _ in range(_MOST_READINGS):
            if (counts := allocator.counts(self._index)) is None:
                return False
            if not (new := counts.allocations - self._total):
                return True
            recording = session.part(Recording)
            is_usable = recording.has_begun and not recording.may_have_gaps
            recorded = self._read_history() if is_usable else []
            if allocator.counts(self._index) == counts:  # No other thread has come between.
                latest = self._latest + recorded[-new:] if new <= len(recorded) else recorded
                self._total, self._latest, self._bounds_since = counts.allocations, latest, {}
                return True
        return False

    def _read_history(self) -> list[Span]:
        entries = session.part(Allocator).history(self._index)
        return [Span(e["addr"], e["size"]) for e in entries if e["action"] == "alloc"]


class AgesByDevice(dict[int, Ages]):
    """The ages on each device that has had a context, by its index."""

    def __missing__(self, index: int) -> Ages:
        return self.setdefault(index, Ages(index))


def _bounds_of(spans: list[Span]) -> list[int]:
    """The starts and ends, in turn, of the stretches of memory that `spans` cover."""
    bounds: list[int] = []
    for address, size in sorted(spans):
        if bounds and address <= bounds[-1]:
            bounds[-1] = max(bounds[-1], address + size)
        else:
            bounds += [address, address + size]
    return bounds
