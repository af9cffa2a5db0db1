"""In a replay, "cuda" in any spelling means the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from saferepr._base import _torch
from saferepr._base.hooking.patches import Patches

_patches = Patches()

_CPU = torch.device("cpu")
_NO_EFFECT = ("synchronize", "set_device", "empty_cache", "reset_peak_memory_stats", "init")
_ZERO = ("current_device", "memory_allocated", "max_memory_allocated", "memory_reserved")
_CONTEXTS = ("device", "device_of", "stream", "current_stream", "default_stream")
_TYPES = ("Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double", "Bool")


def _is_cuda(device: object) -> bool:
    if isinstance(device, str):
        return device.startswith("cuda")
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")


class _OnTheCpu(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = _CPU
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.Tensor.record_stream:
            return None
        if func in (torch.Tensor.to, _torch.parse_to, torch.device):
            at = int(func is torch.Tensor.to)
            if _is_cuda(args[at] if len(args) > at else kwargs.get("type")):
                if func is torch.device:
                    return _CPU
                args = (*args[:at], _CPU, *args[at + 1 :])
        elif func is torch.Tensor.type and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], args[1].replace("cuda.", ""), *args[2:])
        elif func is torch.nn.functional.one_hot:
            return _one_hot(*args, **kwargs)
        return func(*args, **kwargs)


def _one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """`one_hot` as a GPU runs it, where only the scatter checks the values."""
    if num_classes < 1:
        num_classes = int(input.max()) + 1
    return input.new_zeros(*input.shape, num_classes).scatter_(-1, input.unsqueeze(-1), 1)


class _Idle:
    """A stream or an event: on the CPU there is nothing to wait for."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __enter__(self) -> _Idle:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def elapsed_time(self, other: object) -> float:
        return 0.0

    def __getattr__(self, name: str) -> Callable[..., _Idle]:
        return _Idle


def _autocast_on_the_cpu() -> None:
    initialise, enter = torch.autocast.__init__, torch.autocast.__enter__

    @functools.wraps(initialise)
    def init(
        self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        # The CPU's default is bfloat16, which would hide a float16 overflow.
        if _is_cuda(device_type) or (dtype is None and device_type == "cpu"):
            device_type, dtype = "cpu", dtype or torch.float16
        initialise(self, device_type, dtype, *args, **kwargs)

    @functools.wraps(enter)
    def enter_on_cpu(self: torch.autocast) -> object:
        self.device = "cpu"  # One that was pickled still says "cuda".
        return enter(self)

    _patches.set(torch.autocast, "__init__", init)
    _patches.set(torch.autocast, "__enter__", enter_on_cpu)


def _generators_on_the_cpu() -> None:
    original = torch.Generator

    class AnyGenerator(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, original)

        def __call__(cls, device: object = None) -> torch.Generator:
            return original("cpu")

    _patches.set(torch, "Generator", AnyGenerator("Generator", (), {}))


def _eager(model: object = None, **options: object) -> object:
    return _eager if model is None else model


def _answering(answer: object) -> Callable[..., object]:
    """A new function that gives `answer`. Dynamo's import fails if torch has one twice."""
    return lambda *args, **kwargs: answer


def _never_cuda(set_default_device: Callable[[object], None]) -> Callable[[object], None]:
    return lambda device: set_default_device(None if _is_cuda(device) else device)


def make_cuda_mean_cpu() -> None:
    """Patches torch for the rest of the process, which must have CUDA hidden from it."""
    answers = {
        **dict.fromkeys(_NO_EFFECT),
        **dict.fromkeys(_ZERO, 0),
        **dict.fromkeys(_CONTEXTS, _Idle()),
        "is_bf16_supported": True,
    }
    for name, answer in answers.items():
        _patches.set(torch.cuda, name, _answering(answer))
    for name in _TYPES:
        _patches.set(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    for cls in (torch.cuda.Stream, torch.cuda.Event):
        _patches.set(cls, "__new__", _Idle)
    _patches.wrap(torch, "set_default_device", _never_cuda)
    _patches.set(torch, "compile", _eager)
    _patches.set(torch.nn.Module, "compile", _answering(None))
    torch.serialization.register_package(
        0, lambda storage: None, lambda storage, place: storage if _is_cuda(place) else None
    )
    _autocast_on_the_cpu()
    _generators_on_the_cpu()
    _OnTheCpu().__enter__()
