"""The recorder in Python: wrappers around the operators of the table."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from saferepr._base import _torch
from saferepr._base.contain import swallow
from saferepr._base.hooking.untraced import untraced
from saferepr._base.interrupts import ours
from saferepr._base.places import Location
from saferepr._base.state import session
from saferepr._base.views import View
from saferepr._watch.device.devices import Devices
from saferepr._watch.device.interface import WITNESS_LIMIT, Span
from saferepr._watch.operators.table import Operator, operators
from saferepr._watch.recorder.call import Launch
from saferepr._watch.recorder.interface import WATCHING, Guard, MarkedCall
from saferepr._watch.recorder.ledger import Ledger, OpenCall


class PythonRecorder:
    """The reference for what a recorder does. It prefers being clear to being fast."""

    def __init__(self) -> None:
        self.is_on = False
        self.guard: Guard | None = None
        self.ledger = session.part(Ledger)
        self.is_in_native_call: Callable[[], bool] = lambda: False

    def start(self, guard: Guard | None) -> None:
        _torch.route_of(_torch.keys_of_the_cpu())  # If this fails, it must not be in a user's call.
        wrapped_on_backend_select()
        self.guard, self.is_on = guard, True

    def stop(self) -> None:
        self.guard, self.is_on = None, False

    def calls(self) -> list[MarkedCall]:
        return self.ledger.calls()

    def marked_places(self) -> set[Location]:
        return self.ledger.marked_places()


@functools.cache
def _library() -> torch.library.Library:
    """It is never destroyed: unregistering a kernel crashes threads that are running it."""
    return torch.library.Library("aten", "IMPL")


def wrapped_on_backend_select() -> list[Operator]:
    """The first call registers every wrapper."""
    return [operator for overload, operator in operators().items() if _register(overload, operator)]


@functools.cache
def _register(overload: _torch.Overload, operator: Operator) -> bool:
    if operator.rule.name == "_assert_async":
        # CPU kernels raise their own errors through it, and C++ cannot catch one from Python.
        _torch.wrap_cuda_kernel(_library(), overload, functools.partial(_wrap, operator))
    elif not _torch.has_kernel(overload, "BackendSelect"):
        wrapper = _wrap(operator, _torch.redispatcher(overload))
        _library().impl(overload, wrapper, "BackendSelect", with_keyset=True)
        return True
    return False


def _wrap(operator: Operator, kernel: Callable[..., object]) -> Callable[..., object]:
    routes: dict[int, _torch.Route] = {}  # They go by the bits of a key set, which is slow to make.

    def watched(keys: torch._C.DispatchKeySet, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        try:
            if (route := routes.get(bits := keys.raw_repr())) is None:
                route = routes[bits] = untraced(_torch.route_of, keys)
            recorder, thread = session.part(PythonRecorder), threading.get_ident()
            in_calls = recorder.ledger.threads_in_calls
            is_nested = thread in in_calls or recorder.is_in_native_call()
            if route.is_cpu_only or not recorder.is_on or is_nested:
                return kernel(route.keys_below, *args, **kwargs)
            progress, caller = untraced(OpenCall), sys._getframe().f_back
            try:
                in_calls.add(thread)
                if refusal := untraced(_begin, recorder, progress, operator, args, kwargs, caller):
                    raise refusal
                result = kernel(route.keys_below, *args, **kwargs)
                untraced(progress.end)
                return result
            except BaseException:
                refusal = None  # It would form a cycle with its traceback.
                untraced(progress.end)
                raise
            finally:
                in_calls.discard(thread)
        except Exception as error:
            # PyCharm's "On raise" stops only in the innermost frame of a traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    _torch.hide_from_dynamo(watched)
    return watched


def _begin(
    recorder: PythonRecorder,
    progress: OpenCall,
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
            if device.error is not None or _has_only_masks(launch):
                return None
            if lane := device.lane((ledger := recorder.ledger).threads_in_calls):
                progress.lane, call = lane, ledger.noter.note(launch)
                # Backward repeats the checks of forward, so its operands are rarely worth a copy.
                spans = [] if call.backward else _spans_to_witness(launch)
                progress.marked = ledger.open(call, lane, spans)
    except ours(Exception) as error:
        swallow(error, WATCHING)
    return None


def _has_only_masks(launch: Launch) -> bool:
    """A mask cannot assert, and graph code is full of them."""
    indices = launch.checked_operands()
    return launch.operator.takes_masks and all(index.dtype is torch.bool for index in indices)


def _spans_to_witness(launch: Launch) -> list[Span]:
    views = [View.of_noted(operand) for operand in launch.checked_operands() if not operand.is_cpu]
    spans = [Span(view.address, view.span) for view in views if view and view.address]
    return [span for span in spans if 0 < span.size <= WITNESS_LIMIT]
