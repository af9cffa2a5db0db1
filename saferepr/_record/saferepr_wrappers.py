"""The wrappers around the operators of the table."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from saferepr import _torch
from saferepr._contain import swallow
from saferepr._device.devices import Devices
from saferepr._device.interface import Lane
from saferepr._interrupts import ours
from saferepr._record.call import Launch
from saferepr._record.ledger import Ledger, MarkedCall
from saferepr._record.table import Operator, operators
from saferepr._saferepr_untraced import untraced
from saferepr._state import session

# It returns the error to raise in place of a launch, if there is one.
Guard = Callable[[Launch], Exception | None]

WATCHING = "watching operators"


class Watch:
    """What the wrappers do in this session."""

    def __init__(self) -> None:
        self.is_on = False
        self.guard: Guard | None = None
        self.ledger = Ledger()
        # On a GPU these operators call each other, and only a thread's outermost call counts.
        self.threads_in_calls: set[int] = set()


@dataclass(slots=True)
class _Progress:
    """It is filled in step by step, so that a call can be ended wherever it was interrupted."""

    lane: Lane | None = None
    marked: MarkedCall | None = None


@functools.cache
def _library() -> torch.library.Library:
    """It is never destroyed: unregistering a kernel crashes threads that are running it."""
    return torch.library.Library("aten", "IMPL")


def register() -> None:
    _torch.route_of(_torch.keys_of_the_cpu())  # If this fails, it must not be in the user's call.
    for overload, operator in operators().items():
        _register(overload, operator)


@functools.cache
def _register(overload: Any, operator: Operator) -> None:
    if operator.rule.name == "_assert_async":
        # CPU kernels raise their own errors through it, and C++ cannot catch one from Python.
        _torch.wrap_cuda_kernel(_library(), overload, functools.partial(_wrap, operator))
    elif not _torch.has_kernel(overload, "BackendSelect"):
        wrapper = _wrap(operator, _torch.redispatcher(overload))
        _library().impl(overload, wrapper, "BackendSelect", with_keyset=True)


def _wrap(operator: Operator, kernel: Callable[..., object]) -> Callable[..., object]:
    routes: dict[int, _torch.Route] = {}  # They go by the bits of a key set, which is slow to make.

    def watched(keys: Any, *args: Any, **kwargs: Any) -> object:
        __tracebackhide__ = True
        try:
            if (route := routes.get(bits := keys.raw_repr())) is None:
                route = routes[bits] = untraced(_torch.route_of, keys)
            watch, thread = session.part(Watch), threading.get_ident()
            if route.is_cpu_only or not watch.is_on or thread in watch.threads_in_calls:
                return kernel(route.keys_below, *args, **kwargs)
            progress, caller = untraced(_Progress), sys._getframe().f_back
            try:
                watch.threads_in_calls.add(thread)
                if refusal := untraced(_begin, watch, progress, operator, args, kwargs, caller):
                    raise refusal
                result = kernel(route.keys_below, *args, **kwargs)
                untraced(_end, watch, progress)
                return result
            except BaseException:
                refusal = None  # It would form a cycle with its traceback.
                untraced(_end, watch, progress)
                raise
            finally:
                watch.threads_in_calls.discard(thread)
        except Exception as error:
            # PyCharm's "On raise" stops only in the innermost frame of a traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    _torch.hide_from_dynamo(watched)
    return watched


def _begin(
    watch: Watch,
    progress: _Progress,
    operator: Operator,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    caller: FrameType | None,
) -> Exception | None:
    try:
        with _torch.NoTorchFunction():
            if not (device := session.part(Devices).known.get(args[operator.first_tensor].device)):
                return None
            launch = Launch(operator, device, args, kwargs, caller)
            if (guard := watch.guard) and (refusal := guard(launch)):
                return refusal
            if lane := watch.ledger.lane_for(launch, watch.threads_in_calls):
                progress.lane = lane
                progress.marked = watch.ledger.open(launch, lane)
    except ours(Exception) as error:
        swallow(error, WATCHING)
    return None


def _end(watch: Watch, progress: _Progress) -> None:
    try:
        try:
            if marked := progress.marked:
                watch.ledger.close(marked)
        finally:
            progress.marked = None
            if progress.lane:
                progress.lane.leave()
    except ours(Exception) as error:
        swallow(error, WATCHING)
