"""Watches Python's calls of the operators of `torch.library`.

Nothing is registered with the dispatcher, so the arguments and results are never converted, and
calls from C++ are left alone. A program that looks up no custom operator gets no wrapper.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from saferepr._base import _torch
from saferepr._base.contain import contained
from saferepr._base.hooking.patches import Patches
from saferepr._base.hooking.untraced import untraced
from saferepr._base.private_names import CUSTOM_OPERATORS
from saferepr._base.state import session
from saferepr._base.views import View
from saferepr._base.walking import items_of
from saferepr._watch.device.devices import Devices
from saferepr._watch.recorder.kernel import Kernel, KernelKind
from saferepr._watch.recorder.kernel_calls import KernelLaunch, marked_as_kernel

TORCHS_OWN = frozenset(
    """
    aten prim prims profiler quantized _quantized mkldnn mkl onednn sparse inductor inductor_prims
    c10d _c10d_functional c10d_functional _c10d_functional_autograd _dtensor symm_mem fsdp
    quantized_decomposed export onnx debugprims rngprims streams higher_order static_runtime
    _native _test _inductor_test flex_lib mkldnn_prepacked mempool quantization debug_mode_ops coor
    onnx_symbolic
    """.split()  # noqa: SIM905
)

_MOST_LISTED = 8  # The device is that of a tensor among the arguments, or early in a list of them.

_patches = Patches()


def start() -> None:
    """Start for good, since compiled code holds on to the methods that it has looked up."""
    if not _patches:
        _patches.wrap(_torch.Packet, "__init__", _noticing_it)
        for packet in _torch.packets_looked_up():
            _notice(packet)


def _noticing_it(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def init(packet: _torch.Packet, /, *args: object, **kwargs: object) -> None:
        initialise(packet, *args, **kwargs)
        untraced(_notice, packet)

    _torch.hide_from_dynamo(init)
    return init


def _notice(packet: _torch.Packet) -> None:
    with contained(CUSTOM_OPERATORS.title):
        if _is_custom(packet):
            for cls in (_torch.Packet, _torch.Overload):
                _patches.wrap(cls, "__call__", _marking_custom_ones)


def _is_custom(operator: _torch.Overload | _torch.Packet) -> bool:
    return _torch.name_of(operator).partition("::")[0] not in TORCHS_OWN


def _marking_custom_ones(method: Callable[..., object]) -> Callable[..., object]:
    return marked_as_kernel(_describe, method, lambda args: _is_custom(args[0]))


def _describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelLaunch | None:
    operator, *given = args
    values = [
        v for each in (*given, *kwargs.values()) for v in items_of(each, _MOST_LISTED) or [each]
    ]
    tensors = [value for value in values if issubclass(type(value), torch.Tensor)]
    # A tensor with its own dispatch, such as a compiler's fake one, launches nothing by itself.
    views = [View.of_noted(t) for t in tensors if not _torch.has_own_dispatch(type(t))]
    known = session.part(Devices).known
    if not (device := next((known[v.device] for v in views if v and v.device in known), None)):
        return None
    fitting = [s.arguments for s in _torch.schemas_of(operator) if _fits(s, len(given), kwargs)]
    # Where several overloads may be meant, a place has a name only if they agree on it.
    names = [{each[n].name for each in fitting} for n in range(len(given))]
    labels = [min(found) if len(found) == 1 else f"#{n + 1}" for n, found in enumerate(names)]
    written = tuple(
        labels[n] if n < len(labels) else argument.name
        for each in fitting
        for n, argument in enumerate(each)
        if argument.alias_info and argument.alias_info.is_write
    )
    kernel = Kernel(KernelKind.OPERATOR, _torch.name_of(operator), written)
    return KernelLaunch(kernel, device, dict(zip(labels, given, strict=True)) | kwargs)


def _fits(schema: torch.FunctionSchema, positional: int, kwargs: dict[str, Any]) -> bool:
    names = [argument.name for argument in schema.arguments]
    return positional <= len(names) and kwargs.keys() <= {*names[positional:]}
