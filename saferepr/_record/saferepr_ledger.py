"""The ledger of watched calls: what is done on each side of a launch.

Operands and variables matter only if the device stops inside the call. So they are noted after the
launch, and only while its closing mark has not landed. A device that waits for the host spares the
host that work, and a device that is behind leaves it the time.
"""

from __future__ import annotations

import os
import threading
from operator import mul
from time import time_ns
from typing import Any

import torch

from saferepr import _torch
from saferepr._device.interface import PAGE_BITS, WITNESS_LIMIT, Device, Lane, Pages, Span, Witness
from saferepr._record.saferepr_call import Call, Launch
from saferepr._record.saferepr_notes import note_new_page
from saferepr._record.saferepr_stack import NotedStack, note_place

_LONG_PAUSE = 1_000_000  # ns between calls: allocating is slow, so a new segment often shows as one
_CALLS_BEFORE_PRUNING = 12  # dropping several at once is cheaper

# A call until it returns, with its opening mark and its start in ns. An object costs too much.
Running = tuple[Launch, Lane, int, int, list[Witness]]

# Each thread's outermost call, since on a GPU these operators nest; None for one without marks.
running: dict[int, Running | None] = {}
# The calls that returned before the device had left them, as far as they may still matter.
pending: dict[Lane, list[Call]] = {}
# The last call that the device had left by then: its device, its start and end, and its place.
last_left: dict[Lane, tuple[Device, int, int, NotedStack]] = {}

reading_frames = threading.RLock()
_address_of = _torch.address_of


def open_call(launch: Launch, thread: int) -> Running | None:
    """Do what cannot wait until after the launch. Call it with torch functions disabled."""
    operator, device, args, kwargs, _, task = launch
    if operator.takes_masks and _only_masks(args[1]):
        return None
    if device.error is not None or (lane := device.lane(thread)) is None:
        return None
    now, due = time_ns(), False
    spans: list[Span] = []
    if task < 0:  # backward repeats forward's checks, on operands that are ready for rescue
        pages = lane.pages
        for place in operator.checked:
            operand = args[place] if place < len(args) else kwargs.get(operator.names[place])
            _find_spans(operand, pages, spans)
        due = now > pages.due or now > lane.last_used + _LONG_PAUSE
        lane.last_used = now
    if (witnesses := lane.enter(spans)) is None:
        return None
    if due:
        lane.prepare_rescue()
    return launch, lane, lane.issued, now, witnesses


def close_call(opened: Running, thread: int) -> None:
    (_, device, _, _, caller, task), lane, _, started, _ = opened
    ended = time_ns()
    if lane.leave() or not _keep(opened, ended, thread):
        last_left[lane] = device, started, ended, note_place(caller, task)
        pending.pop(lane, None)


def _keep(opened: Running, ended: int, thread: int) -> bool:
    """False if the device has left the call in the meantime."""
    lane = opened[1]
    try:
        if (call := take_notes(opened, ended)) is None:
            return False
        calls = pending.get(lane) or pending.setdefault(lane, [])
        calls.append(call)
    finally:
        with reading_frames:  # this thread's frames must stand still while another reads them
            running[thread] = None
    if len(calls) > _CALLS_BEFORE_PRUNING:
        # The last call that the device has left stays, as the near end of an unknown fault's span.
        reached, dropped = lane.reached(), 0
        while dropped + 1 < len(calls) and calls[dropped + 1].mark < reached:
            dropped += 1
        del calls[:dropped]
    return True


def take_notes(opened: Running, ended: int) -> Call | None:
    """None if the device leaves the call before they are done."""
    launch, lane, mark, started, witnesses = opened
    pages = lane.pages
    with _torch.NoTorchFunction():
        call = Call(launch, pages)
        if lane.reached() > mark:  # that was time enough for a device that was idle
            return None
        call.note_context(launch, pages)
    if not pages.due:
        lane.prepare_rescue()  # it works until the error surfaces
    call.mark, call.started, call.ended, call.witnesses = mark, started, ended, witnesses
    return call


def _only_masks(indices: list[torch.Tensor | None]) -> bool:
    """A mask cannot assert, and graph code is full of them."""
    for index in indices:  # noqa: SIM110
        if index is not None and index.dtype is not torch.bool:
            return False
    return True


def _find_spans(operand: Any, pages: Pages, spans: list[Span]) -> None:
    """Add an operand that is on the device to `pages`, and to `spans` if it is fit to witness."""
    if type(operand) is list:
        for each in operand:
            _find_spans(each, pages, spans)
    elif isinstance(operand, torch.Tensor) and not operand.is_cpu:
        try:
            address, size = _address_of(operand), operand.nbytes
            if size and not operand.is_contiguous():
                strides = operand.stride()
                size = (sum(map(mul, operand.shape, strides)) - sum(strides) + 1) * operand.itemsize
        except RuntimeError:  # sparse or nested
            return
        if address >> PAGE_BITS not in pages:
            note_new_page(address, pages)
        if address and 0 < size <= WITNESS_LIMIT:
            spans.append((address, size))


def _forget() -> None:
    pending.clear()
    last_left.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
