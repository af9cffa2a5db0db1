"""Reads from the ledger how far the devices have come."""

from __future__ import annotations

from dataclasses import dataclass

from saferepr._watch.device.interface import Device
from saferepr._watch.recorder.active import recorder
from saferepr._watch.recorder.interface import MarkedCall


@dataclass(frozen=True)
class Progress:
    """The calls that the devices have left, entered and not reached, each in launch order."""

    left: list[MarkedCall]
    entered: list[MarkedCall]
    unreached: list[MarkedCall]


def progress_of(dead: list[Device]) -> Progress:
    progress = Progress([], [], [])
    for marked in recorder().calls():
        if marked.call.device in dead:
            stopped = progress.entered if marked.is_entered else progress.unreached
            (progress.left if marked.is_left else stopped).append(marked)
    return progress


def is_behind() -> bool:
    """Whether a device has yet to leave a call that has returned."""
    calls = recorder().calls()
    return any(not call.is_left and call.lane.issued > call.opening_mark for call in calls)
