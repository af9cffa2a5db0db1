"""The one-line view of an `nn.Module`."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from saferepr._base import _torch
from saferepr._base.interrupts import ours
from saferepr._base.text import one_line
from saferepr._base.views import plain_torch


def module_line(module: torch.nn.Module) -> str:
    with plain_torch():
        tensors = list(_tensors_of(module, set()))
        sizes = [
            math.prod(tensor.shape)
            for tensor in tensors
            if isinstance(tensor, torch.nn.Parameter) and not torch.nn.parameter.is_lazy(tensor)
        ]
        devices = " and ".join(sorted({str(tensor.device) for tensor in tensors}))
    count = f"{sum(sizes):,} parameter{'' if sum(sizes) == 1 else 's'}"
    mode = {True: "training", False: "eval"}.get(vars(module).get("training", ""))
    return f"{_title(module)}: {', '.join(filter(None, (count, devices, mode)))}"


def _title(module: torch.nn.Module) -> str:
    try:
        settings = one_line(module.extra_repr(), 120)
    except ours(Exception):  # Its __init__ may be only half done.
        settings = ""
    return type(module).__name__ + (f"({settings})" if settings else "")


def _tensors_of(module: torch.nn.Module, seen: set[int]) -> Iterator[torch.Tensor]:
    for member in _torch.members_of(module).values():
        if id(member) not in seen:
            seen.add(id(member))
            if isinstance(member, torch.nn.Module):
                yield from _tensors_of(member, seen)
            elif isinstance(member, torch.Tensor):
                yield member
