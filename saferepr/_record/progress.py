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


def progress_of(dead: list[Device]) -> tuple[list[LeftCall], list[tuple[Lane, Call]]]:
    """The calls that these devices have left, and the others, both in the order of their launch."""
    calls = _not_returned(dead)
    for lane, pending in list(ledger.pending.items()):
        calls |= {(lane, call.mark): call for call in list(pending) if call.device in dead}
    left = [LeftCall(lane, *noted) for lane, noted in list(ledger.last_left.items())]
    stopped = []
    for (lane, mark), call in calls.items():
        if mark < lane.reached():
            left.append(LeftCall(lane, call.device, call.started, call.ended, call.stack))
        else:
            stopped.append((lane, call))
    return (
        sorted((call for call in left if call.device in dead), key=lambda call: call.started),
        sorted(stopped, key=lambda pair: (pair[1].started, pair[1].mark)),
    )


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
