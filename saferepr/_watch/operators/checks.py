"""The vocabulary of the operator table: from a call's arguments to its requirements.

Arguments come by their names in the schema. Of a tensor, only `shape` and `dtype` may be read.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from saferepr._watch.operators.requirements import (
    Allowed,
    Ascending,
    End,
    NonZero,
    Operand,
    Requirement,
    RisingRuns,
    RowSums,
    Total,
)

Arguments = Mapping[str, Any]
Size = Callable[[Arguments], int | None]  # It gives None where no kernel would run.

_MASKS = (torch.bool, torch.uint8)
_OUT_OF_RANGE = "{noun} {{value}} is out of range for {{subject}}, {extent}"


@dataclass(frozen=True)
class Check:
    argument: str
    requirements: Callable[[Any, Arguments], Iterator[Requirement]]


def _label(argument: str) -> str:
    return "input" if argument == "self" else argument


def size_of(name: str, *, at: str | int) -> Size:
    def size(arguments: Arguments) -> int | None:
        shape = list(arguments[name].shape) or [1]
        indexed = shape.pop(arguments[at] if isinstance(at, str) else at)
        return indexed if all(shape) else None

    return size


def elements_of(name: str, *, last: int = 0) -> Size:
    return lambda arguments: math.prod(arguments[name].shape[-last:])


def product_of(name: str) -> Size:
    return lambda arguments: math.prod(arguments[name])


def classes(arguments: Arguments) -> int:
    shape = arguments["self"].shape or [1]
    return int(shape[min(1, len(shape) - 1)])


def below(
    argument: str,
    size: Size,
    *,
    wraps: bool | Callable[[Arguments], bool] = False,
    also: str | None = None,
    noun: str = "index",
    extent: str = "whose dimension has size {}",
) -> Check:
    """An index from 0, or from -size if it `wraps`, to size - 1."""

    def requirements(tensor: Operand, arguments: Arguments) -> Iterator[Requirement]:
        if (n := size(arguments)) is not None and not tensor.dtype.is_floating_point:
            lowest = -n if (wraps(arguments) if callable(wraps) else wraps) else 0
            allowed = Allowed(lowest, n - 1, arguments[also] if also else None)
            counted = re.sub("(?<=ss)es$|s$", "", extent) if n == 1 else extent
            wording = _OUT_OF_RANGE.format(noun=noun, extent=counted.format(n))
            yield Requirement(_label(argument), tensor, allowed, wording, is_index=True)

    return Check(argument, requirements)


def is_sparse(arguments: Arguments) -> bool:
    return bool(arguments["self"].is_sparse)


def each_within_its_dimension(argument: str) -> Check:
    def requirements(
        indices: Sequence[Operand | None], arguments: Arguments
    ) -> Iterator[Requirement]:
        shape, dimension, checked = arguments["self"].shape, 0, {}
        for place, index in enumerate(indices):
            if index is not None and index.dtype in _MASKS:
                dimension += len(index.shape)
                continue
            if index is not None and not index.dtype.is_floating_point:
                checked[dimension] = place
            dimension += 1
        others = [size for at, size in enumerate(shape) if at not in checked]
        if not all(others) or not all(all(i.shape) for i in indices if i is not None):
            return
        for dimension, place in checked.items():
            size = shape[dimension]
            label = argument if len(checked) == 1 else f"{argument}[{place}]"
            wording = f"index {{value}} is out of range for {{dimension}} of size {size}"
            allowed = Allowed(-size, size - 1)
            yield Requirement(
                label, indices[place], allowed, wording, is_index=True, dimension=dimension
            )

    return Check(argument, requirements)


def between(argument: str, low: int, high: int | Size | None, *, finite: bool = False) -> Check:
    def requirements(tensor: Operand, arguments: Arguments) -> Iterator[Requirement]:
        allowed = Allowed(low, high(arguments) if callable(high) else high)
        must = "finite and " if finite else ""
        wording = f"{{subject}} got {{value}} in its {{operand}}, which must be {must}{{allowed}}"
        yield Requirement(_label(argument), tensor, allowed, wording, finite)

    return Check(argument, requirements)


def _simple(argument: str, kind: type[Requirement], wording: str) -> Check:
    allowed = Allowed(None, None)
    return Check(argument, lambda t, _: iter([kind(_label(argument), t, allowed, wording)]))


def ascending(argument: str) -> Check:
    return _simple(argument, Ascending, "{subject} got {operand} that decrease, to {value}")


def no_empty_row(argument: str) -> Check:
    return _simple(argument, RowSums, "{subject} got a row of probabilities that sums to 0")


def nonzero(argument: str) -> Check:
    return _simple(argument, NonZero, "the condition given to {subject} is false")


def ends_at(argument: str, column: int, value: Size) -> Check:
    def requirements(tensor: Operand, arguments: Arguments) -> Iterator[Requirement]:
        which = "last" if column else "first"
        wording = f"{{subject}} got {{value}} {which} in {{operand}}, where it must be {{allowed}}"
        yield End(
            argument, tensor, Allowed(value(arguments), value(arguments)), wording, column=column
        )

    return Check(argument, requirements)


def rising_from(argument: str, starts: str) -> Check:
    def requirements(tensor: Operand, arguments: Arguments) -> Iterator[Requirement]:
        wording = "{subject} got {value} in {operand}, out of order or repeated within its row"
        yield RisingRuns(argument, tensor, Allowed(None, None), wording, starts=arguments[starts])

    return Check(argument, requirements)


def sums_to(argument: str, total: str) -> Check:
    def requirements(tensor: Operand, arguments: Arguments) -> Iterator[Requirement]:
        if (wanted := arguments[total]) is not None:
            wording = f"the {{operand}} of {{subject}} sum to {{value}}, but {total} is {{limit}}"
            yield Total(argument, tensor, Allowed(wanted, wanted), wording)

    return Check(argument, requirements)


def selects_at_most(argument: str, size: Size) -> Check:
    def requirements(mask: Operand, arguments: Arguments) -> Iterator[Requirement]:
        elements = math.prod(torch.broadcast_shapes(mask.shape, arguments["self"].shape))
        wording = "the mask of {subject} selects {value} elements, but its source has {limit}"
        repeats = elements // math.prod(mask.shape)
        yield Total(argument, mask, Allowed(0, size(arguments)), wording, repeats=repeats)

    return Check(argument, requirements)


def grouped_extent(arguments: Arguments) -> int:
    """The size of the dimension that a grouped matrix product splits."""
    left, right = arguments["self"].shape, arguments["mat2"].shape
    return int(right[-1] if len(left) == 3 else left[0] if len(right) == 3 else left[1])
