"""What a debugger's variables view shows for tensors, and for the objects that hold them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from saferepr._contain import contained
from saferepr._debugger.fault_entry import Node
from saferepr._device.interface import Health
from saferepr._errors import SafereprError
from saferepr._evidence import sources
from saferepr._recorder.views import plain_torch
from saferepr._render.children import Text, children_of
from saferepr._render.describe import describe, is_holder, is_tensor_or_storage, shows_a_tensor
from saferepr._state import session


class Lines:
    """Holders are covered too: PyCharm would sort a set of tensors, which compares them."""

    def can_provide(self, cls: Any, name: str) -> bool:
        return isinstance(cls, type) and (is_tensor_or_storage(cls) or is_holder(cls))

    def get_str(self, value: Any, *_: object) -> str | None:
        """None leaves it to the debugger."""
        with contained("the variables view"):
            if session.settings.mode and shows_a_tensor(value):
                return describe(value)
        return None


class Children:
    def can_provide(self, cls: Any, name: str) -> bool:
        return isinstance(cls, type) and issubclass(cls, (torch.Tensor, Node))

    def get_dictionary(self, value: torch.Tensor | Node) -> dict[str, Any]:
        with contained("the variables view"):
            return value.children() if isinstance(value, Node) else children_of(value)
        return {"error": Text("saferepr cannot expand this")}

    def get_contents_debug_adapter_protocol(
        self, value: torch.Tensor | Node, fmt: object = None
    ) -> list[tuple[str, Any, str | None]]:
        """As `get_dictionary`, but in order, and with the suffix that reaches each."""
        children = self.get_dictionary(value).items()
        real = ("shape", "dtype", "device", "grad", "grad_fn", "requires_grad")
        return [(name, child, f".{name}" if name in real else None) for name, child in children]

    def resolve(self, value: torch.Tensor | Node, name: str) -> Any:
        return self.get_dictionary(value).get(name)


def _readable(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    with plain_torch():
        if sources.health_of(value.device) is not Health.DEAD:
            return value
        if (values := sources.values_of(value)) is None:
            raise SafereprError(f"there are no values to show: {describe(value)}")
        return values.float() if values.dtype == torch.bfloat16 else values


def on_cpu(convert: Callable[..., str]) -> Callable[..., str]:
    return functools.wraps(convert)(lambda tensor, *args: convert(_readable(tensor), *args))


class EvaluatingOnCpu:
    """Stands for the module through which PyCharm's table view evaluates its expression."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def eval_in_context(self, *args: Any, **kwargs: Any) -> Any:
        return _readable(self._module.eval_in_context(*args, **kwargs))
