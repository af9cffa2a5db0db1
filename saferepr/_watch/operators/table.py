"""The operators that can assert on a device, and the rule of each.

The guard applies a rule before the launch, the diagnosis after the fault, the replay on the CPU.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from saferepr._base import _torch
from saferepr._base.interrupts import ours
from saferepr._watch.operators.checks import (
    Check,
    ascending,
    below,
    between,
    classes,
    each_within_its_dimension,
    elements_of,
    ends_at,
    grouped_extent,
    is_sparse,
    no_empty_row,
    nonzero,
    product_of,
    rising_from,
    selects_at_most,
    size_of,
    sums_to,
)
from saferepr._watch.operators.requirements import Requirement


class Rule:
    """What some of aten's operators require. A name with a dot is that overload alone."""

    def __init__(self, name: str, operators: str, *checks: Check, cpu_checks: bool = True) -> None:
        self.name, self.operators, self.checks = name, operators.split(), checks
        self.cpu_checks = cpu_checks  # A CPU kernel that does not check reads out of bounds.


_rows, _dim = size_of("weight", at=0), size_of("self", at="dim")
_ROWS, _CLASSES, _ELEMENTS = "which has {} rows", "which has {} classes", "which has {} elements"
_along_dim = below("index", _dim)
_flat = below("index", elements_of("self"), wraps=True, extent=_ELEMENTS)
_unpooled = below("indices", product_of("output_size"), extent="whose output has {} elements")

# fmt: off
RULES = (
    Rule("embedding", "embedding", below("indices", _rows, extent=_ROWS)),
    Rule("embedding", "embedding_renorm_",
         below("indices", size_of("self", at=0), wraps=True, extent=_ROWS)),
    Rule("embedding_bag", "_embedding_bag _embedding_bag_forward_only",
         below("indices", _rows, extent=_ROWS),
         between("offsets", 0, elements_of("indices")), ascending("offsets"), cpu_checks=False),
    Rule("index_select", "index_select", below("index", _dim, wraps=is_sparse)),
    Rule("index", "index", each_within_its_dimension("indices")),
    Rule("index_put", "index_put index_put_ _index_put_impl_",
         each_within_its_dimension("indices")),
    Rule("index_add", "index_add index_add_", _along_dim),
    Rule("index_reduce", "index_reduce index_reduce_", _along_dim),
    Rule("index_copy", "index_copy index_copy_", _along_dim),
    Rule("index_fill", "index_fill index_fill_", below("index", _dim, wraps=True)),
    Rule("take", "take", _flat),
    Rule("put", "put put_", _flat),
    Rule("gather", "gather", _along_dim),
    Rule("scatter", "scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_",
         _along_dim),
    Rule("masked_scatter", "masked_scatter masked_scatter_",
         selects_at_most("mask", elements_of("source"))),
    Rule("repeat_interleave", "repeat_interleave",
         between("repeats", 0, None), sums_to("repeats", "output_size")),
    Rule("max_unpool2d", "max_unpool2d", _unpooled),
    Rule("max_unpool3d", "max_unpool3d", _unpooled),
    Rule("nll_loss", "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward",
         below("target", classes, also="ignore_index", noun="target", extent=_CLASSES)),
    Rule("binary_cross_entropy", "binary_cross_entropy",
         between("self", 0, 1), between("target", 0, 1)),
    Rule("multi_margin_loss", "multi_margin_loss",
         below("target", classes, noun="target", extent=_CLASSES)),
    Rule("multinomial", "multinomial", between("self", 0, None, finite=True), no_empty_row("self")),
    Rule("bernoulli", "bernoulli.default bernoulli.out", between("self", 0, 1)),
    Rule("bernoulli", "bernoulli bernoulli_", between("p", 0, 1)),
    Rule("poisson", "poisson", between("self", 0, None)),
    Rule("normal", "normal", between("std", 0, None)),
    Rule("_assert_async", "_assert_async", nonzero("self")),
    Rule("segment_reduce", "segment_reduce", between("lengths", 0, None), ascending("offsets")),
    Rule("_grouped_mm", "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2",
         between("offs", 0, grouped_extent), ascending("offs"), cpu_checks=False),
    Rule("_validate_compressed_sparse_indices", "_validate_compressed_sparse_indices",
         ends_at("compressed_idx", 0, lambda _: 0),
         ends_at("compressed_idx", -1, lambda a: a["nnz"]),
         ascending("compressed_idx"), below("plain_idx", lambda a: a["dim"]),
         rising_from("plain_idx", starts="compressed_idx")),
    Rule("fractional_max_pool2d", "fractional_max_pool2d_backward",
         below("indices", elements_of("self", last=2), extent=_ELEMENTS)),
    Rule("fractional_max_pool3d", "fractional_max_pool3d_backward",
         below("indices", elements_of("self", last=3), extent=_ELEMENTS)),
)
# fmt: on


class Operator:
    """One overload, with its rule and the places of its arguments."""

    def __init__(self, overload: _torch.Overload, rule: Rule) -> None:
        self.overload, self.rule = overload, rule
        arguments = _torch.schema_of(overload).arguments
        self.names: list[str] = [argument.name for argument in arguments]
        self._defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}
        tensors = [argument.name for argument in arguments if "Tensor" in str(argument.type)]
        self.first_tensor = self.names.index(tensors[0]) if tensors else 0
        checked = {check.argument for check in rule.checks}
        self.checked = [self.names.index(name) for name in tensors if name in checked]
        self.written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        types = " ".join(str(argument.real_type) for argument in arguments)
        self.takes_enums = any(name in types for name in ("ScalarType", "Layout", "MemoryFormat"))
        self.takes_masks = rule.name in ("index", "index_put")
        self.has_autocast = rule.name in ("nll_loss", "scatter", "index_put", "multi_margin_loss")

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
        return {**self._defaults, **dict(zip(self.names, args, strict=False)), **kwargs}

    def requirements(self, arguments: Mapping[str, object]) -> list[Requirement]:
        """A call's requirements. A malformed one has none, since torch rejects it on the host."""
        try:
            return [
                requirement
                for check in self.rule.checks
                if _has_values(operand := arguments.get(check.argument))
                for requirement in check.requirements(operand, arguments)
            ]
        except ours(IndexError, AttributeError, RuntimeError):
            return []


def _has_values(operand: Any) -> bool:
    return isinstance(operand, (list, tuple)) or (
        operand is not None and math.prod(operand.shape) > 0
    )


@functools.cache
def operators() -> dict[_torch.Overload, Operator]:
    """The watched operators, by overload. A composite arrives as its parts, and is left out."""
    found = {}
    for rule in RULES:
        for name, _, only in (operator.partition(".") for operator in rule.operators):
            packet = getattr(torch.ops.aten, name, None)  # Not every release has every one.
            for overload_name in [only] if only else packet.overloads() if packet else ():
                operator = Operator(getattr(packet, overload_name), rule)
                keys = ("CPU", "CUDA", "CompositeExplicitAutograd")
                if operator.checked and any(_torch.has_kernel(operator.overload, k) for k in keys):
                    found[operator.overload] = operator
    return found
