"""The ledger of watched calls: what is done on each side of a launch, and what is kept of it."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Sequence

from saferepr._base.places import Location
from saferepr._watch.device.interface import Lane, Span
from saferepr._watch.recorder.call import Call, CallNoter, KernelCall
from saferepr._watch.recorder.interface import MarkedCall
from saferepr._watch.recorder.stack import NotedCode

# A device's queue holds about a thousand launches, so more pile up only if marks never land.
_MOST_WAITING = 4096
_MOST_PLACES = 20_000


class Ledger:
    """The calls that each lane has yet to leave. Enter them with torch functions disabled."""

    def __init__(self) -> None:
        self.noter = CallNoter()
        self.order = ctypes.c_uint64()  # The native recorder counts its calls in it too.
        # On a GPU the operators with rules call each other, and only a thread's outermost counts.
        self.threads_in_calls: set[int] = set()
        # A lane keeps the last call that the device has left, and all that came after it.
        self._calls: dict[Lane, deque[MarkedCall]] = {}
        self._places: dict[tuple[int, int], NotedCode] = {}

    def open(self, call: Call | KernelCall, lane: Lane, spans: Sequence[Span]) -> MarkedCall | None:
        """Do all that comes before the launch. The caller leaves the lane, whatever happens."""
        calls = self._calls.get(lane) or self._calls.setdefault(lane, deque())
        while len(calls) > 1 and calls[1].is_left:
            calls.popleft()
        if len(calls) >= _MOST_WAITING:
            return None
        started = call.device.prepare_rescue()
        if (witnesses := lane.enter(spans)) is None:
            return None
        self.order.value += 1
        marked = MarkedCall(
            call, self.order.value, lane, lane.stream, lane.issued, witnesses, started
        )
        calls.append(marked)
        if type(call) is Call and call.stack.frames and len(self._places) < _MOST_PLACES:
            innermost = call.stack.frames[0]
            if isinstance(innermost.code, NotedCode):
                self._places[id(innermost.code), innermost.offset] = innermost.code
        return marked

    def calls(self) -> list[MarkedCall]:
        kept = [call for calls in list(self._calls.values()) for call in calls.copy()]
        return sorted(kept, key=lambda call: call.order)

    def marked_places(self) -> set[Location]:
        return {
            Location.at(code.get(), offset) for (_, offset), code in self._places.copy().items()
        }
