"""Watches compiled graphs, Triton launches and CUDA graphs, once the program has imported them."""

from __future__ import annotations

import functools
import sys
import threading
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from saferepr._base import _torch
from saferepr._base.hooking.imports import after_import
from saferepr._base.hooking.patches import Patches
from saferepr._base.hooking.side_table import SideTable
from saferepr._base.hooking.starting import start_feature
from saferepr._base.private_names import COMPILED, CUDA_GRAPHS, TRITON
from saferepr._base.state import session
from saferepr._base.views import View
from saferepr._watch.device.devices import Devices
from saferepr._watch.device.interface import WITNESS_LIMIT, Device, Span
from saferepr._watch.inductor.lookups import lookups_in
from saferepr._watch.inductor.text import Graph
from saferepr._watch.recorder.kernel import CompiledGraph, Kernel, KernelKind, TritonLaunch
from saferepr._watch.recorder.kernel_calls import Describe, KernelLaunch, marked_as_kernel
from saferepr._watch.recorder.like_importlib_bootstrap import with_marks
from saferepr._watch.recorder.open_call import OpenCall

_MOST_WITNESSES = 8
_CUDA_GRAPH = Kernel(KernelKind.CUDA_GRAPH, "CUDAGraph")

_patches = Patches()


class _Kernels(SideTable[object, Kernel]):
    """What has been worked out for each compiled graph that is alive."""


class _Autotuning(threading.local):
    """The autotuner first warms a candidate up, and only that launch gets marks."""

    is_on = is_timing = False


def start() -> None:
    """Start for good, since compiled code holds on to the methods that it has looked up."""
    after_import("torch._inductor.output_code", _watch_inductor)
    after_import("triton.runtime.autotuner", _watch_triton)
    start_feature(CUDA_GRAPHS, lambda: _watch(torch.cuda.CUDAGraph, "replay", _describe_replay))


def _watch_inductor(module: ModuleType) -> None:
    start_feature(COMPILED, lambda: _watch(module.CompiledFxGraph, "__call__", _describe_graph))


def _watch_triton(autotuner: ModuleType) -> None:
    def wrap() -> None:
        _patches.wrap(autotuner.Autotuner, "_bench", _autotuning)
        _patches.wrap(
            sys.modules["triton.runtime.jit"].JITFunction,
            "run",
            lambda run: marked_as_kernel(_describe_triton, run, _is_untimed),
        )

    start_feature(TRITON, wrap)


def _watch(cls: type, method: str, describe: Describe) -> None:
    _patches.wrap(cls, method, functools.partial(marked_as_kernel, describe))


def _autotuning(bench: Callable[..., object]) -> Callable[..., object]:
    def begin(call: OpenCall) -> None:
        state = session.part(_Autotuning)
        call.leave_nesting = vars(state).clear
        state.is_on = True

    return with_marks(bench, lambda args: session.settings.watches, begin)


def _is_untimed(args: object) -> bool:
    state = session.part(_Autotuning)
    was_timing, state.is_timing = state.is_timing, state.is_on
    return not was_timing


def _device(index: int | None = None) -> Device | None:
    index = _torch.current_device() if index is None else index
    return session.part(Devices).known.get(torch.device("cuda", index))


def _describe_replay(args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelLaunch | None:
    return KernelLaunch(_CUDA_GRAPH, device, {}) if (device := _device()) else None


def _describe_triton(args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelLaunch | None:
    function, *given = args
    if kwargs.get("warmup") or not torch.cuda.is_initialized() or not (device := _device()):
        return None
    launch, names = TritonLaunch(function), function.arg_names
    if callable(grid := kwargs.get("grid")):
        kwargs["grid"] = functools.partial(_noting_grid, launch, grid)
    else:
        launch.note_grid(grid)
    arguments = dict(zip(names, given, strict=False)) | {n: kwargs[n] for n in names if n in kwargs}
    return KernelLaunch(
        Kernel(KernelKind.TRITON, function.__name__, launch=launch), device, arguments
    )


def _noting_grid(launch: TritonLaunch, grid: Callable[[object], object], meta: object) -> object:
    launch.note_grid(sizes := grid(meta))
    return sizes


def _describe_graph(args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelLaunch | None:
    compiled, inputs = args
    if "cuda" not in compiled.device_types or not (device := _device(min(compiled.device_idxs))):
        return None
    if (kernel := session.part(_Kernels).get(compiled)) is None:
        kernel = session.part(_Kernels).add(compiled, _kernel_of(compiled, len(inputs)))
    known = kernel.compiled
    assert known
    arguments = {name: inputs[place] for name, place in known.noted.items()}
    views = (View.of_noted(each) for name in known.indices if _is_index(each := arguments[name]))
    spans = [Span(view.address, view.span) for view in views if view]
    small = [span for span in spans if 0 < span.size <= WITNESS_LIMIT]
    return KernelLaunch(kernel, device, arguments, small[:_MOST_WITNESSES])


def _is_index(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda and not value.is_floating_point()


def _kernel_of(compiled: Any, count: int) -> Kernel:
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)}
    graph = Graph(compiled.inductor_post_grad_graph_str or "", files)
    graph = graph if len(graph.inputs) == count else Graph("")
    lookups = lookups_in(graph)
    steps = {node for lookup in lookups for node in lookup.steps}
    written = [graph.inputs[place].name for place in compiled.mutated_input_idxs if graph.inputs]
    noted = {
        node.name: place
        for place, node in enumerate(graph.inputs)
        if node in steps or node.name in written or (node.type or "").startswith("Sym")
    }
    constants = (compiled.constants or {}).items()
    known = CompiledGraph(
        graph,
        lookups,
        {name: view for name, tensor in constants if (view := View.of(tensor))},
        noted,
        [node.name for node in graph.inputs if node in steps],
        may_overwrite_inputs=bool(compiled.fx_kwargs.get("is_backward")),
    )
    return Kernel(KernelKind.COMPILED, "compiled graph", tuple(written), known)
