"""PyCharm's View as Array and View as Image, which get a dead tensor's CPU copy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from saferepr._base.errors import SafereprError
from saferepr._base.hooking.patches import Patches
from saferepr._base.text import say
from saferepr._base.views import plain_torch
from saferepr._inspect.cpu_copies.on_cpu import on_cpu
from saferepr._inspect.display.describe import describe
from saferepr._inspect.evidence import sources
from saferepr._watch.device.interface import Health

_patches = Patches()


def serve_dead_tensors() -> None:
    from _pydevd_bundle import pydevd_tables, pydevd_vars

    converters = pydevd_vars.TYPE_TO_XML_CONVERTERS
    if "Tensor" in converters:
        converters["Tensor"] = converters["Parameter"] = _converting_copies(converters["Tensor"])
        _patches.wrap(pydevd_tables, "pydevd_vars", _EvaluatingOnCpu)


def _readable(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    with plain_torch():
        if sources.health_of(value.device) is not Health.DEAD:
            return value
        if (values := sources.values_of(value)) is None:
            raise SafereprError(f"there are no values to show: {describe(value)}")
        return values.float() if values.dtype == torch.bfloat16 else values


def _converting_copies(convert: Callable[..., str]) -> Callable[..., str]:
    return functools.wraps(convert)(lambda tensor, *args: convert(_readable(tensor), *args))


class _EvaluatingOnCpu:
    """Stands for the module through which PyCharm's table view evaluates its expression."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def eval_in_context(self, *args: Any, **kwargs: Any) -> Any:
        with on_cpu(say):
            value = self._module.eval_in_context(*args, **kwargs)
        if type(value) is dict and "data" in value:  # This is how it asks for a sorted table.
            return {**value, "data": _readable(value["data"])}
        return _readable(value)
