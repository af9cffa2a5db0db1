"""The recorder in Python: wrappers around the operators of the table."""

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
from saferepr._places import Location
from saferepr._recorder.call import Launch
from saferepr._recorder.interface import WATCHING, Guard, MarkedCall
from saferepr._recorder.ledger import Ledger
from saferepr._rules.table import Operator, operators
from saferepr._state import session
from saferepr._untraced import untraced


class PythonRecorder:
    """The reference for what a recorder does. It prefers being clear to being fast."""

    def __init__(self) -> None:
        self.is_on = False
        self.guard: Guard | None = None
        self.ledger = Ledger()
        # On a GPU these operators call each other, and only a thread's outermost call counts.
        self.threads_in_calls: set[int] = set()

    def start(self, guard: Guard | None) -> None:
        _torch.route_of(_torch.keys_of_the_cpu())  # If this fails, it must not be in a user's call.
        for overload, operator in operators().items():
            _register(overload, operator)
        self.guard, self.is_on = guard, True

    def stop(self) -> None:
        self.guard, self.is_on = None, False

    def calls(self) -> list[MarkedCall]:
        return self.ledger.calls()

    def marked_places(self) -> set[Location]:
        return self.ledger.marked_places()


@dataclass(slots=True)
class _Progress:
    """It is filled in step by step, so that a call can be ended wherever it was interrupted."""

    lane: Lane | None = None
    marked: MarkedCall | None = None


@functools.cache
def _library() -> torch.library.Library:
    """It is never destroyed: unregistering a kernel crashes threads that are running it."""
    return torch.library.Library("aten", "IMPL")


@functools.cache
def _register(overload: _torch.Overload, operator: Operator) -> None:
    if operator.rule.name == "_assert_async":
        # CPU kernels raise their own errors through it, and C++ cannot catch one from Python.
        _torch.wrap_cuda_kernel(_library(), overload, functools.partial(_wrap, operator))
    elif not _torch.has_kernel(overload, "BackendSelect"):
        wrapper = _wrap(operator, _torch.redispatcher(overload))
        _library().impl(overload, wrapper, "BackendSelect", with_keyset=True)


def _wrap(operator: Operator, kernel: Callable[..., object]) -> Callable[..., object]:
    routes: dict[int, _torch.Route] = {}  # They go by the bits of a key set, which is slow to make.

    def watched(keys: torch._C.DispatchKeySet, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        try:
            if (route := routes.get(bits := keys.raw_repr())) is None:
                route = routes[bits] = untraced(_torch.route_of, keys)
            recorder, thread = session.part(PythonRecorder), threading.get_ident()
            if route.is_cpu_only or not recorder.is_on or thread in recorder.threads_in_calls:
                return kernel(route.keys_below, *args, **kwargs)
            progress, caller = untraced(_Progress), sys._getframe().f_back
            try:
                recorder.threads_in_calls.add(thread)
                if refusal := untraced(_begin, recorder, progress, operator, args, kwargs, caller):
                    raise refusal
                result = kernel(route.keys_below, *args, **kwargs)
                untraced(_end, recorder, progress)
                return result
            except BaseException:
                refusal = None  # It would form a cycle with its traceback.
                untraced(_end, recorder, progress)
                raise
            finally:
                recorder.threads_in_calls.discard(thread)
        except Exception as error:
            # PyCharm's "On raise" stops only in the innermost frame of a traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    _torch.hide_from_dynamo(watched)
    return watched


def _begin(
    recorder: PythonRecorder,
    progress: _Progress,
    operator: Operator,
    args: tuple[Any, ...],
    kwargs: dict[str, object],
    caller: FrameType | None,
) -> Exception | None:
    try:
        with _torch.NoTorchFunction():
            if not (device := session.part(Devices).known.get(args[operator.first_tensor].device)):
                return None
            launch = Launch(operator, device, args, kwargs, caller)
            if (guard := recorder.guard) and (refusal := guard(launch)):
                return refusal
            if lane := recorder.ledger.lane_for(launch, recorder.threads_in_calls):
                progress.lane = lane
                progress.marked = recorder.ledger.open(launch, lane)
    except ours(Exception) as error:
        swallow(error, WATCHING)
    return None


def _end(recorder: PythonRecorder, progress: _Progress) -> None:
    try:
        try:
            if marked := progress.marked:
                recorder.ledger.close(marked)
        finally:
            progress.marked = None
            if progress.lane:
                progress.lane.leave()
    except ours(Exception) as error:
        swallow(error, WATCHING)
