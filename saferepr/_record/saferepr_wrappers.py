"""The wrappers around the operators of the table, and their ledger of calls."""

from __future__ import annotations

import functools
import sys
import threading
from collections import deque
from collections.abc import Callable
from operator import mul
from time import time_ns
from types import FrameType
from typing import Any

import torch

from saferepr import _torch
from saferepr._contain import swallow
from saferepr._device.devices import known
from saferepr._device.interface import WITNESS_LIMIT, Device, Lane, Pages, Span, Witness
from saferepr._record.saferepr_notes import Held, hold_all, note_all
from saferepr._record.saferepr_slots import reader_of
from saferepr._record.saferepr_stack import NotedStack, note_backward, note_stack
from saferepr._record.table import Operator, operators
from saferepr._saferepr_untraced import untraced


class Call:
    """A watched call, as notes. It holds no device tensor, frame or module alive."""

    __slots__ = (
        *("args", "backward", "device", "ended", "kwargs", "mark"),
        *("modes", "operator", "stack", "started", "witnesses"),
    )
    args: list[Any]
    kwargs: dict[str, Any]
    stack: NotedStack
    operator: Operator
    device: Device
    modes: tuple[bool, bool, torch.dtype | None]  # grad, inference, autocast
    backward: bool
    witnesses: list[Witness]
    mark: int  # the opening one
    started: int  # nanoseconds
    ended: int


# Given the operator, its arguments and a way to note the call, returns the error to raise.
Guard = Callable[[Operator, tuple[Any, ...], dict[str, Any], Callable[[], Call]], Exception | None]

_CALLS_BEFORE_PRUNING = 12  # dropping several at once is cheaper

ledger: dict[Lane, deque[Call]] = {}
watching = False
guard: Guard | None = None

_inside: set[int] = set()  # threads in a watched call: on a GPU these operators nest
_library: list[torch.library.Library] = []


def register() -> None:
    """Never undone: unregistering a kernel crashes threads that are running it."""
    if _library:
        return
    _library.append(library := torch.library.Library("aten", "IMPL"))
    for overload, operator in operators().items():
        if operator.rule.name == "_assert_async":
            # CPU kernels raise their own errors through it, and C++ cannot catch one from Python.
            _torch.wrap_cuda_kernel(library, overload, functools.partial(_wrap, operator))
        elif not _torch.has_kernel(overload, "BackendSelect"):
            wrapper = _wrap(operator, _torch.redispatcher(overload))
            library.impl(overload, wrapper, "BackendSelect", with_keyset=True)


def _wrap(operator: Operator, launch: Callable[..., Any]) -> Callable[..., Any]:
    below, first = _torch.keys_below_wrappers(), operator.first_tensor
    get_ident, no_torch_function = threading.get_ident, _torch.NoTorchFunction

    def watched(keys: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        lane = refusal = None
        if outermost := watching and (thread := get_ident()) not in _inside:
            _inside.add(thread)
        try:
            if outermost:
                try:
                    with no_torch_function():
                        device = known.get(args[first].device)
                        if device and guard:
                            refusal = _ask_guard(guard, operator, device, args, kwargs)
                        if device and not refusal:
                            lane = _enter(operator, device, args, kwargs)
                except Exception as error:
                    untraced(swallow, error)
                if refusal:
                    raise refusal
            return launch(keys & below, *args, **kwargs)
        except Exception as error:
            # PyCharm's "On raise" stops only in the innermost frame of a traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            if outermost:
                _inside.discard(thread)
                refusal = None  # it would form a cycle with its traceback
                if lane:
                    ledger[lane][-1].ended = time_ns()
                    lane.leave()

    _torch.hide_from_dynamo(watched)
    return watched


def _ask_guard(
    ask: Guard, operator: Operator, device: Device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Exception | None:
    caller = sys._getframe(1).f_back

    def note() -> Call:
        call = _note_context(operator, device, caller, Pages(), hold=True)
        call.args = hold_all(args)
        call.kwargs = dict(zip(kwargs, hold_all(kwargs.values()), strict=True))
        return call

    return untraced(ask, operator, args, kwargs, note)


def _enter(
    operator: Operator, device: Device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Lane | None:
    if operator.takes_masks and _only_masks(args[1]):
        return None
    if device.error is not None or (lane := device.lane()) is None:
        return None
    pages = lane.pages
    call = _note_context(operator, device, sys._getframe(1).f_back, pages)
    call.args = notes = note_all(args, pages)
    call.kwargs = kwargs and dict(zip(kwargs, note_all(kwargs.values(), pages), strict=True))
    spans: list[Span] = []
    call.started = call.ended = now = time_ns()
    if call.backward:  # it repeats forward's checks, on operands that are ready for rescue
        now = 0
    else:
        for place in operator.checked:
            if place < len(args):
                _keep_operands(args, notes, place, spans)
            elif (name := operator.names[place]) in kwargs:
                _keep_operands(kwargs, call.kwargs, name, spans)
    if (witnesses := lane.enter(spans, now)) is None:
        return None
    call.witnesses, call.mark = witnesses, lane.issued
    calls = ledger.get(lane) or ledger.setdefault(lane, deque())
    calls.append(call)
    if len(calls) > _CALLS_BEFORE_PRUNING:
        # The last call that the device has left stays, as the near end of an unknown fault's span.
        reached = lane.reached()
        while len(calls) > 1 and calls[1].mark < reached:
            calls.popleft()
    return lane


def _only_masks(indices: list[torch.Tensor | None]) -> bool:
    """A mask cannot assert, and graph code is full of them."""
    for index in indices:  # noqa: SIM110
        if index is not None and index.dtype is not torch.bool:
            return False
    return True


def _keep_operands(values: Any, notes: Any, place: int | str, spans: list[Span]) -> None:
    """Copy a checked operand that is on the CPU; add one on the device to `spans` to witness."""
    note = notes[place]
    if type(note) is list:
        for inner in range(len(note[2])):
            _keep_operands(values[place], note[2], inner, spans)
    elif type(note) is tuple and note[0]:
        tensor = values[place]
        if tensor.is_cpu:
            notes[place] = Held(tensor.detach().clone())
            return
        address, strides, (dtype, shape, _, _) = note
        last = sum(map(mul, shape, strides)) - sum(strides)
        if 0 not in shape and (span := (last + 1) * dtype.itemsize) <= WITNESS_LIMIT:
            spans.append((address, span))


def _note_context(
    operator: Operator, device: Device, caller: FrameType | None, pages: Pages, hold: bool = False
) -> Call:
    call = Call()
    call.operator, call.device = operator, device
    task = _torch.backward_task()
    call.backward = task >= 0
    if caller is None and call.backward:
        call.stack, call.modes = note_backward(task, pages, hold), (True, False, None)
        return call
    call.stack = note_stack(caller, pages, hold)
    if call.backward:  # a hook, or a checkpoint that runs again
        call.stack = call.stack + note_backward(task, pages, hold)
    in_autocast = torch.autocast_increment_nesting() > 1
    torch.autocast_decrement_nesting()
    autocast = _autocast_dtype(operator, caller) if in_autocast else None
    call.modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast
    return call


def _autocast_dtype(operator: Operator, caller: FrameType | None) -> torch.dtype | None:
    dtype = torch.get_autocast_dtype("cuda")
    if torch.is_autocast_enabled("cuda"):
        return dtype
    # Autocast turns itself off inside its own operators. Their caller's tensors tell if it was on.
    if operator.has_autocast and caller:
        for value in reader_of(caller.f_code)[1](caller):
            if isinstance(value, torch.Tensor) and value.dtype == dtype:
                return dtype
    return None
