"""The wrappers around the operators of the table."""

from __future__ import annotations

import functools
from collections.abc import Callable
from sys import _getframe
from threading import get_ident
from typing import Any

import torch

from saferepr import _torch
from saferepr._contain import swallow
from saferepr._device.devices import known
from saferepr._record.saferepr_call import Call, Launch, refused_call
from saferepr._record.saferepr_ledger import close_call, open_call, running
from saferepr._record.table import Operator, operators
from saferepr._saferepr_untraced import untraced

# Given the operator, its arguments and a way to note the call, returns the error to raise.
Guard = Callable[[Operator, tuple[Any, ...], dict[str, Any], Callable[[], Call]], Exception | None]

watching = False
guard: Guard | None = None

_library: list[torch.library.Library] = []
_routes: dict[int, tuple[Any, bool]] = {}  # by the bits of a key set, which is slow to make anew
_no_torch_function, _backward_task = _torch.NoTorchFunction, _torch.backward_task


def register() -> None:
    """Never undone: unregistering a kernel crashes threads that are running it."""
    if _library:
        return
    _route(_torch.keys_of_the_cpu())  # if this fails, let it be here and not in the user's call
    _library.append(library := torch.library.Library("aten", "IMPL"))
    for overload, operator in operators().items():
        if operator.rule.name == "_assert_async":
            # CPU kernels raise their own errors through it, and C++ cannot catch one from Python.
            _torch.wrap_cuda_kernel(library, overload, functools.partial(_wrap, operator))
        elif not _torch.has_kernel(overload, "BackendSelect"):
            wrapper = _wrap(operator, _torch.redispatcher(overload))
            library.impl(overload, wrapper, "BackendSelect", with_keyset=True)


def _route(keys: Any) -> tuple[Any, bool]:
    route = _routes[keys.raw_repr()] = untraced(_torch.keys_below_wrappers, keys)
    return route


def _wrap(operator: Operator, kernel: Callable[..., Any]) -> Callable[..., Any]:
    def watched(keys: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        below, cpu_only = _routes.get(keys.raw_repr()) or _route(keys)
        thread = opened = refusal = None
        try:
            if watching and not cpu_only and get_ident() not in running:
                running[thread := get_ident()] = None
                try:
                    with _no_torch_function():
                        if device := known.get(args[operator.first_tensor].device):
                            caller = _getframe().f_back
                            launch = operator, device, args, kwargs, caller, _backward_task()
                            if not (guard and (refusal := _ask(guard, launch))):
                                running[thread] = opened = open_call(launch, thread)
                except Exception as error:
                    untraced(swallow, error)
                if refusal:
                    raise refusal
            return kernel(below, *args, **kwargs)
        except Exception as error:
            # PyCharm's "On raise" stops only in the innermost frame of a traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            if thread:
                refusal = None  # it would form a cycle with its traceback
                try:
                    if opened:
                        close_call(opened, thread)
                except Exception as error:
                    untraced(swallow, error)
                finally:
                    del running[thread]

    _torch.hide_from_dynamo(watched)
    return watched


def _ask(guard: Guard, launch: Launch) -> Exception | None:
    operator, _, args, kwargs, _, _ = launch
    return untraced(guard, operator, args, kwargs, functools.partial(refused_call, launch))
