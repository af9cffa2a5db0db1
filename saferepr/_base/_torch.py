"""The one way to torch's private names, which `private_names.py` lists by feature.

Importing this needs none of them, so that one that has gone costs only its own feature.
"""

from __future__ import annotations

import functools
import inspect
import re
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypedDict, cast

import torch

from saferepr._base.hooking.tracebacks import drop_own_frames
from saferepr._base.hooking.untraced import untraced
from saferepr._base.private_names import private

_C: Any = torch._C

if TYPE_CHECKING:
    # One overload of an operator, such as aten.gather.default.
    Overload: TypeAlias = torch._ops.OpOverload
    # All the overloads of one name.
    Packet: TypeAlias = torch._ops.OpOverloadPacket
    KeySet: TypeAlias = torch._C.DispatchKeySet
else:
    Overload, Packet = private("torch._ops:OpOverload"), private("torch._ops:OpOverloadPacket")

VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

NoTorchFunction = private("torch._C:DisableTorchFunction")
NoTorchDispatch = private("torch._C:_DisableTorchDispatch")
NoFuncTorch = private("torch._C:_DisableFuncTorch", nullcontext)
backward_task: Callable[[], int] = private("torch._C:_current_graph_task_id", lambda: -1)
raw_stream: Callable[[int], int] = private(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
current_device: Callable[[], int] = private("torch._C:_cuda_getDevice", lambda: 0)
parse_to = private("torch._C:_nn._parse_to")
make_subclass = private("torch:Tensor._make_subclass")
_is_transformed = private("torch._C:_functorch.is_functorch_wrapped_tensor", lambda tensor: False)
# Plain `data_ptr` would copy a copy-on-write tensor.
address_of: Callable[[torch.Tensor], int] = getattr(
    torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr
)

# A call passes through these on its way to a mode.
MODE_PLUMBING = ("torch.overrides", "torch._library.simple_registry")
MODULE_CALL = private("torch.nn:Module._wrapped_call_impl").__code__
RUN_BACKWARD = "_engine_run_backward"
STATISTICS_RESETS = ("_cuda_resetAccumulatedMemoryStats", "_accelerator_resetAccumulatedStats")
HISTORY_SWITCHES = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")


class Block(TypedDict):
    address: int
    size: int
    state: str


class Segment(TypedDict):
    address: int
    blocks: list[Block]
    total_size: int
    device: int
    stream: int
    is_expandable: bool
    segment_pool_id: tuple[int, int]


class HistoryEntry(TypedDict):
    action: str
    addr: int
    size: int


def when_cuda_starts(callback: Callable[[], None]) -> None:
    torch.cuda._lazy_call(callback)


@functools.cache
def _accepts(function: Callable[..., object], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def segments() -> list[Segment]:
    snapshot: Any = torch.cuda.memory_snapshot
    can_skip_traces = _accepts(snapshot, "include_traces")
    return list(snapshot(include_traces=False) if can_skip_traces else snapshot())


def memory_stats(index: int) -> dict[str, Any]:
    return cast(dict[str, Any], _C._cuda_memoryStats(index))


def history_is_on() -> bool:
    return bool(_C._cuda_isHistoryEnabled())


def start_history(entries: int) -> None:
    """Record the allocator's history, without frees where torch can leave those out."""
    record: Any = torch.cuda.memory._record_memory_history
    can_skip = _accepts(record, "skip_actions")
    skipped = {"skip_actions": ["free_requested", "free_completed"]} if can_skip else {}
    record("all", context=None, stacks="python", max_entries=entries, clear_history=True, **skipped)


def stop_history() -> None:
    torch.cuda.memory._record_memory_history(None, context=None, clear_history=True)


def history(index: int) -> list[HistoryEntry]:
    return list(torch.cuda.memory._snapshot()["device_traces"][index])


class Route(NamedTuple):
    """Where a wrapper sends a call on, and whether all its tensors are plain ones on the CPU."""

    keys_below: KeySet
    is_cpu_only: bool


def route_of(keys: KeySet) -> Route:
    below = keys & _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
    return Route(below, below.raw_repr() == _C.DispatchKeySet(_C.DispatchKey.CPU).raw_repr())


def schema_of(overload: Overload) -> torch.FunctionSchema:
    return overload._schema


def redispatcher(overload: Overload) -> Callable[..., object]:
    return overload._handle.redispatch_boxed


def wrap_cuda_kernel(
    library: torch.library.Library, overload: Overload, wrap: Callable[[Any], Any]
) -> None:
    """Wrap the CUDA kernel of an operator that never waits, since it then runs under the GIL."""
    if has_kernel(overload, "CUDA"):
        kernel: Any = torch.library.get_kernel(overload, "CUDA")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Torch warns that a kernel is overridden.
            library.impl(overload, wrap(kernel.call_boxed), "CUDA", with_keyset=True)


def has_kernel(overload: Overload, key: str) -> bool:
    name = overload.name()
    return bool(
        _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def name_of(operator: Overload | Packet) -> str:
    """The operator's name with its namespace, such as `aten::gather`."""
    packet = operator._overloadpacket if isinstance(operator, Overload) else operator
    return packet._qualified_op_name


def schemas_of(operator: Overload | Packet) -> list[torch.FunctionSchema]:
    """The schemas of all overloads that a call of `operator` may reach, with none looked up."""
    return [operator._schema] if isinstance(operator, Overload) else [*operator._schemas.values()]


def packets_looked_up() -> list[Packet]:
    namespaces = [
        each for each in vars(torch.ops).values() if type(each) is torch._ops._OpNamespace
    ]
    return [each for space in namespaces for each in vars(space).values() if type(each) is Packet]


def hide_from_dynamo(function: Callable[..., object], with_callees: bool = True) -> None:
    """Keep Dynamo from compiling a hook, as it would any function that compiled code calls."""
    frames = getattr(getattr(_C, "_dynamo", None), "eval_frame", None)
    names = ("set_code_exec_strategy", "_FrameAction", "_FrameExecStrategy")
    if all(hasattr(frames, name) for name in names) and isinstance(function, FunctionType):
        set_strategy, actions, strategy = (getattr(frames, name) for name in names)
        callees = actions.SKIP if with_callees else actions.DEFAULT
        set_strategy(function.__code__, strategy(actions.SKIP, callees))


# Hooks do their work through these two, so this keeps Dynamo out of all that work.
hide_from_dynamo(untraced)
hide_from_dynamo(drop_own_frames)


def writes_to(tensor: torch.Tensor) -> int:
    """How often the tensor has been written in place, where torch counts that."""
    return 0 if tensor.is_inference() else tensor._version


def storage_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values() if tensor.layout == torch.sparse_coo else tensor.values()


def wrapped_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """What a functorch wrapper or a traceable subclass holds."""
    if _is_transformed(tensor):
        return [_C._functorch.get_unwrapped(tensor)]
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return [getattr(tensor, name) for name in flatten()[0]] if flatten else []


def has_own_dispatch(cls: type) -> bool:
    """Whether a class of tensors has its own `__torch_dispatch__`. Its metaclass is not asked."""
    return type.__getattribute__(cls, "__torch_dispatch__") is not _C._disabled_torch_dispatch_impl


def storage_at(address: int, device: torch.device, size: int) -> Any:
    return _C._construct_storage_from_data_pointer(address, device, size)


def rebuild_tensor() -> Callable[..., torch.Tensor]:
    """The function by which the files of `torch.save` rebuild a tensor."""
    return torch._utils._rebuild_tensor_v3


def default_device_type() -> str:
    return str(_C._get_default_device()) if VERSION < (2, 3) else torch.get_default_device().type


def packs_bits(dtype: torch.dtype) -> bool:
    """Whether torch cannot give its elements as numbers."""
    return bool(re.fullmatch(r"torch\.(bits.*|u?int[1-7]|float4.*)", str(dtype)))


def print_limits() -> tuple[float, int]:
    """The most elements that torch prints whole, and how many it prints at each end of more."""
    options = torch._tensor_str.PRINT_OPTS
    return options.threshold, options.edgeitems


def printed(tensor: torch.Tensor) -> str:
    """The rows in torch's repr."""
    return str(torch._tensor_str._tensor_str(tensor, 0))


def untyped(storage: object) -> torch.UntypedStorage:
    return cast(torch.UntypedStorage, getattr(storage, "_untyped_storage", storage))


def members_of(module: torch.nn.Module) -> dict[str, object]:
    """A module's own parameters, buffers and children, read without running its code."""
    state = vars(module)
    return {
        k: v for t in ("_parameters", "_buffers", "_modules") for k, v in state.get(t, {}).items()
    }


def without_wrappers(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside torch.compile, DataParallel and DistributedDataParallel."""
    parallel = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
    inner = members_of(module).get("module" if isinstance(module, parallel) else "_orig_mod")
    return without_wrappers(inner) if isinstance(inner, torch.nn.Module) else module


def uncompiled(function: object) -> object:
    while inner := vars(function).get("_torchdynamo_orig_callable"):
        function = inner
        if not isinstance(function, FunctionType):
            break
    return function
