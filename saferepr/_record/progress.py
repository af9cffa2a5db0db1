"""Reads from the ledger how far a device has come."""

from __future__ import annotations

from dataclasses import dataclass

from saferepr._device.interface import Device, Lane
from saferepr._record import saferepr_ledger as ledger
from saferepr._record.saferepr_call import Call
from saferepr._record.saferepr_stack import NotedStack


@dataclass(frozen=True)
class LeftCall:
    """All that is sure to be known of a call that the device has left."""

    lane: Lane
    device: Device
    started: int  # nanoseconds
    ended: int
    stack: NotedStack


_CallsOnLanes = list[tuple[Lane, Call]]


def progress_of(dead: list[Device]) -> tuple[list[LeftCall], _CallsOnLanes, _CallsOnLanes]:
    """The calls that these devices have left, entered and not reached, each in launch order."""
    calls = _not_returned(dead)
    for lane, pending in list(ledger.pending.items()):
        calls |= {(lane, call.mark): call for call in list(pending) if call.device in dead}
    left = [LeftCall(lane, *noted) for lane, noted in list(ledger.last_left.items())]
    entered: _CallsOnLanes = []
    unreached: _CallsOnLanes = []
    for (lane, mark), call in sorted(calls.items(), key=lambda at: (at[1].started, at[1].mark)):
        if mark < (reached := lane.reached()):
            left.append(LeftCall(lane, call.device, call.started, call.ended, call.stack))
        else:
            (entered if mark == reached else unreached).append((lane, call))
    left = sorted((call for call in left if call.device in dead), key=lambda call: call.started)
    return left, entered, unreached


def _not_returned(dead: list[Device]) -> dict[tuple[Lane, int], Call]:
    """Torch may abort, or another thread ask, before a call's own thread has taken its notes."""
    calls = {}
    with ledger.reading_frames:
        for opened in filter(None, list(ledger.running.values())):
            (_, device, *_), lane, mark, started, _ = opened
            # The thread of a call that has been left does not wait for this one.
            inside = device in dead and lane.reached() <= mark
            if inside and (call := ledger.take_notes(opened, started)):
                calls[lane, mark] = call
    return calls


def is_behind() -> bool:
    """Whether a device has yet to leave a call that has returned."""
    return any(lane.reached() < lane.issued & ~1 for lane in list(ledger.pending))
