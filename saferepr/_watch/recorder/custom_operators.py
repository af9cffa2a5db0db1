"""Watches the operators of `torch.library`, from the moment that Python first looks one up."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from saferepr._base import _torch
from saferepr._base.contain import contained
from saferepr._base.hooking.patches import Patches
from saferepr._base.hooking.untraced import untraced
from saferepr._base.state import session
from saferepr._watch.device.devices import Devices
from saferepr._watch.recorder.interface import WATCHING
from saferepr._watch.recorder.kernel import Kernel, KernelKind
from saferepr._watch.recorder.kernel_calls import KernelLaunch, with_marks

_TORCHS_OWN = frozenset(
    """
    aten prim prims profiler quantized _quantized mkldnn mkl onednn sparse inductor inductor_prims
    c10d _c10d_functional c10d_functional _c10d_functional_autograd _dtensor symm_mem fsdp
    quantized_decomposed export onnx debugprims rngprims streams higher_order static_runtime
    """.split()  # noqa: SIM905
)

_patches = Patches()


def start() -> None:
    if not _patches:
        _patches.wrap(_torch.Packet, "__init__", _watching_it)
        for packet in _torch.packets_looked_up():
            _watch(packet)


def _watching_it(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def init(packet: _torch.Packet, *args: object, **kwargs: object) -> None:
        initialise(packet, *args, **kwargs)
        untraced(_watch, packet)

    _torch.hide_from_dynamo(init)
    return init


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    """It is never destroyed: unregistering a kernel crashes threads that are running it."""
    return torch.library.Library(namespace, "IMPL")


def _watch(packet: _torch.Packet) -> None:
    namespace, _, name = _torch.name_of(packet).partition("::")
    if namespace in _TORCHS_OWN:
        return
    with contained(WATCHING):
        for overload in (getattr(packet, each) for each in packet.overloads()):
            schema = _torch.schema_of(overload)
            # One without tensors needs that key to choose its own backend.
            takes_tensors = any(str(argument.type) == "Tensor" for argument in schema.arguments)
            if takes_tensors and _torch.lacks_kernel(overload, "BackendSelect"):
                describe = functools.partial(_describe, f"{namespace}::{name}", schema)
                kernel = with_marks(describe, _passing_on(overload))
                _library(namespace).impl(overload, kernel, "BackendSelect", with_keyset=True)


def _passing_on(overload: _torch.Overload) -> Callable[..., object]:
    redispatch, below = _torch.redispatcher(overload), _torch.keys_below_wrappers()
    return lambda keys, *args, **kwargs: redispatch(keys & below, *args, **kwargs)


def _describe(
    name: str, schema: torch.FunctionSchema, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> KernelLaunch | None:
    arguments = dict(zip((each.name for each in schema.arguments), args[1:], strict=False)) | kwargs
    tensors = (value for value in arguments.values() if isinstance(value, torch.Tensor))
    first = next((tensor for tensor in tensors if tensor.is_cuda), None)
    if first is None or not (device := session.part(Devices).known.get(first.device)):
        return None
    written = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    return KernelLaunch(Kernel(KernelKind.OPERATOR, name, written), device, arguments)
