"""The ledger of watched calls: what is done on each side of a launch, and what is kept of it."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Container
from types import CodeType

import torch

from saferepr._device.interface import WITNESS_LIMIT, Lane, Span
from saferepr._places import Location
from saferepr._recorder.call import CallNoter, Launch
from saferepr._recorder.interface import MarkedCall
from saferepr._recorder.views import View

# A device's queue holds about a thousand launches, so more pile up only if marks never land.
_MOST_WAITING = 4096
_MOST_PLACES = 20_000


class Ledger:
    """Calls are entered in it with torch functions disabled."""

    def __init__(self) -> None:
        self._noter, self._order = CallNoter(), itertools.count()
        # A lane keeps the last call that the device has left, and all that came after it.
        self._calls: dict[Lane, deque[MarkedCall]] = {}
        self._places: dict[tuple[int, int], CodeType] = {}

    def lane_for(self, launch: Launch, threads_in_calls: Container[int]) -> Lane | None:
        """None for a call that gets no marks."""
        if launch.device.error is not None or _has_only_masks(launch):
            return None
        return launch.device.lane(threads_in_calls)

    def open(self, launch: Launch, lane: Lane) -> MarkedCall | None:
        """Do all that comes before the launch. The caller leaves the lane, whatever happens."""
        calls = self._calls.get(lane) or self._calls.setdefault(lane, deque())
        while len(calls) > 1 and calls[1].is_left:
            calls.popleft()
        if len(calls) >= _MOST_WAITING:
            return None
        call = self._noter.note(launch)
        # Backward repeats the checks of forward, so a copy of its operands is rarely of use.
        spans = [] if call.backward else _spans_to_witness(launch)
        started = launch.device.prepare_rescue()
        if (witnesses := lane.enter(spans)) is None:
            return None
        order = next(self._order)
        marked = MarkedCall(call, order, lane, lane.stream, lane.issued, witnesses, started)
        calls.append(marked)
        if call.stack.frames and len(self._places) < _MOST_PLACES:
            innermost = call.stack.frames[0]
            self._places[id(innermost.code), innermost.offset] = innermost.code
        return marked

    def close(self, marked: MarkedCall) -> None:
        """Call it after the launch and before the closing mark, which vouches for the result."""
        marked.ended = marked.call.device.prepare_rescue()

    def calls(self) -> list[MarkedCall]:
        kept = [call for calls in list(self._calls.values()) for call in calls.copy()]
        return sorted(kept, key=lambda call: call.order)

    def marked_places(self) -> set[Location]:
        return {Location.at(code, offset) for (_, offset), code in self._places.copy().items()}


def _has_only_masks(launch: Launch) -> bool:
    """A mask cannot assert, and graph code is full of them."""
    indices = launch.checked_operands()
    return launch.operator.takes_masks and all(index.dtype is torch.bool for index in indices)


def _spans_to_witness(launch: Launch) -> list[Span]:
    views = [View.of_noted(operand) for operand in launch.checked_operands() if not operand.is_cpu]
    spans = [Span(view.address, view.span) for view in views if view and view.address]
    return [span for span in spans if 0 < span.size <= WITNESS_LIMIT]
