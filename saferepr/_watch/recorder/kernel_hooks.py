"""Watches compiled graphs, Triton launches and CUDA graphs, once the program has imported them.

Where a release of torch or Triton lacks one of these hooks, its faults are unknown.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from saferepr._base import _torch
from saferepr._base.hooking.imports import after_import
from saferepr._base.hooking.patches import Patches
from saferepr._base.state import session
from saferepr._base.views import View
from saferepr._watch.device.devices import Devices
from saferepr._watch.device.interface import WITNESS_LIMIT, Device, Span
from saferepr._watch.inductor.lookups import lookups_in
from saferepr._watch.inductor.text import Graph
from saferepr._watch.recorder.kernel import CompiledGraph, Kernel, KernelKind, TritonLaunch
from saferepr._watch.recorder.kernel_calls import Describe, KernelLaunch, with_marks

_MOST_WITNESSES = 8
_CUDA_GRAPH = Kernel(KernelKind.CUDA_GRAPH, "CUDAGraph")

_patches = Patches()


def start() -> None:
    """It is never undone, since compiled code holds on to the methods that it has looked up."""
    after_import("torch._inductor.output_code", _watch_inductor)
    after_import("triton.runtime.jit", _watch_triton)
    _watch(torch.cuda, "CUDAGraph", "replay", _describe_replay)


def _watch_inductor(module: ModuleType) -> None:
    _watch(module, "CompiledFxGraph", "__call__", _describe_graph)


def _watch_triton(module: ModuleType) -> None:
    _watch(module, "JITFunction", "run", _describe_triton)


def _watch(module: ModuleType, cls: str, method: str, describe: Describe) -> None:
    if owner := getattr(module, cls, None):
        _patches.wrap(owner, method, functools.partial(with_marks, describe))


def _device(index: int | None = None) -> Device | None:
    index = _torch.current_device() if index is None else index
    return session.part(Devices).known.get(torch.device("cuda", index))


def _describe_replay(args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelLaunch | None:
    return KernelLaunch(_CUDA_GRAPH, device, {}) if (device := _device()) else None


def _describe_triton(args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelLaunch | None:
    function, *given = args
    if kwargs.get("warmup") or not torch.cuda.is_initialized() or not (device := _device()):
        return None
    launch, names = TritonLaunch(function, None), function.arg_names
    if callable(grid := kwargs.get("grid")):
        kwargs["grid"] = functools.partial(_noting_grid, launch, grid)
    else:
        launch.grid = grid
    arguments = dict(zip(names, given, strict=False)) | {n: kwargs[n] for n in names if n in kwargs}
    return KernelLaunch(
        Kernel(KernelKind.TRITON, function.__name__, launch=launch), device, arguments
    )


def _noting_grid(launch: TritonLaunch, grid: Callable[[object], object], meta: object) -> object:
    launch.grid = grid(meta)
    return launch.grid


def _describe_graph(args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelLaunch | None:
    compiled, inputs = args
    if "cuda" not in compiled.device_types or not (device := _device(min(compiled.device_idxs))):
        return None
    if (kernel := vars(compiled).get("_saferepr_kernel")) is None:
        kernel = vars(compiled)["_saferepr_kernel"] = _kernel_of(compiled, len(inputs))
    known: CompiledGraph = kernel.compiled
    arguments = {name: inputs[place] for name, place in known.noted.items()}
    views = (View.of_noted(each) for name in known.indices if _is_index(each := arguments[name]))
    spans = [Span(view.address, view.span) for view in views if view]
    small = [span for span in spans if 0 < span.size <= WITNESS_LIMIT]
    return KernelLaunch(kernel, device, arguments, small[:_MOST_WITNESSES])


def _is_index(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda and not value.is_floating_point()


def _kernel_of(compiled: Any, count: int) -> Kernel:
    graph = Graph(getattr(compiled, "inductor_post_grad_graph_str", None) or "")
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
