"""What an operator requires of an operand's values, and how a breach is worded."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch

Number = int | float


class Operand(Protocol):
    """A tensor, or a view of one that may be gone. A rule reads nothing else of it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...


@dataclass(frozen=True)
class Allowed:
    min: Number | None
    max: Number | None
    also: int | None = None

    def __str__(self) -> str:
        if self.max is not None and self.min is not None and self.max < self.min:
            return "none"
        span = f"{self.min} or more" if self.max is None else f"{self.min} to {self.max}"
        span = str(self.min) if self.min == self.max else span
        is_apart = self.also is not None and not (self.min or 0) <= self.also <= (self.max or 0)
        return f"{span}, or {self.also}" if is_apart else span


@dataclass(frozen=True)
class Breach:
    requirement: Requirement
    values: torch.Tensor = field(repr=False)  # This is the whole operand, on the CPU.
    value: Number
    position: list[int] | None
    count: int
    allowed: Allowed | None

    def headline(self, subject: str, numbers_dimension: bool = True) -> str:
        value = "NaN" if math.isnan(self.value) else f"{self.value:.8g}"
        dimension = self.requirement.dimension
        return self.requirement.wording.format(
            value=self.value if isinstance(self.value, int) else value,
            subject=subject,
            operand=self.requirement.operand,
            dimension=f"dimension {dimension}," if numbers_dimension else "a dimension",
            allowed=self.allowed,
            limit=self.allowed.max if self.allowed else None,
        )


@dataclass(frozen=True)
class Requirement:
    """Every value, or every figure that a subclass derives from them, must be `allowed`."""

    operand: str
    tensor: Any  # It is a tensor, or a view of one that may be gone.
    allowed: Allowed
    wording: str = "{subject} got {value} in {operand}, which must be {allowed}"
    finite: bool = False
    is_index: bool = False
    dimension: int | None = field(default=None, kw_only=True)

    def with_values(self, load: Callable[[Any], torch.Tensor]) -> Requirement:
        """The same, with any other operand that it depends on loaded."""
        return self

    def figures(self, values: torch.Tensor) -> torch.Tensor:
        # A uint8 operand could not be compared with -100.
        return values if values.is_floating_point() else values.long()

    def bad(self, values: torch.Tensor) -> torch.Tensor:
        """Which figures break the requirement. Works on any device, and waits for none."""
        figures, allowed = self.figures(values), self.allowed
        good = figures >= allowed.min if allowed.min is not None else figures == figures
        if allowed.max is not None:
            good &= figures <= allowed.max
        if allowed.also is not None:
            good |= figures == allowed.also
        if self.finite:
            good &= figures != math.inf
        return ~good

    def breach(self, values: torch.Tensor) -> Breach | None:
        bad = self.bad(values)
        if not (count := int(bad.count_nonzero())):
            return None
        first, position = int(bad.flatten().byte().argmax()), list[int]()
        for size in reversed(bad.shape):
            first, index = divmod(first, size)
            position.insert(0, index)
        return self.describe(values, position, count)

    def describe(self, values: torch.Tensor, position: list[int], count: int) -> Breach:
        value = self.figures(values)[tuple(position)].item()
        return Breach(self, values, value, position, count, self.allowed)


def first_breach(requirements: Iterable[Requirement]) -> Breach | None:
    """The first breach among requirements on live tensors."""
    breaches = (each.breach(each.tensor.detach().cpu()) for each in requirements)
    return next(filter(None, breaches), None)


class RowSums(Requirement):
    def figures(self, values: torch.Tensor) -> torch.Tensor:
        return values.sum(-1, dtype=torch.float64)

    def bad(self, values: torch.Tensor) -> torch.Tensor:
        return self.figures(values) == 0

    def describe(self, values: torch.Tensor, position: list[int], count: int) -> Breach:
        return Breach(self, values, 0.0, position, count, None)


class NonZero(RowSums):
    def figures(self, values: torch.Tensor) -> torch.Tensor:
        return values


@dataclass(frozen=True)
class Total(Requirement):
    repeats: int = 1  # Broadcasting repeats each value this often.

    def figures(self, values: torch.Tensor) -> torch.Tensor:
        return values.sum(dtype=torch.long) * self.repeats

    def describe(self, values: torch.Tensor, position: list[int], count: int) -> Breach:
        return Breach(self, values, int(self.figures(values)), None, count, self.allowed)


class Ascending(Requirement):
    """No value is below the one before it."""

    def bad(self, values: torch.Tensor) -> torch.Tensor:
        return values.diff(prepend=values[..., :1]) < 0

    def describe(self, values: torch.Tensor, position: list[int], count: int) -> Breach:
        *row, column = position
        allowed = Allowed(int(values[(*row, column - 1)]), self.allowed.max)
        return Breach(self, values, int(values[tuple(position)]), position, count, allowed)


@dataclass(frozen=True)
class RisingRuns(Requirement):
    """Each value is above the one before it, except where a run starts."""

    starts: Any = None

    def with_values(self, load: Callable[[Any], torch.Tensor]) -> Requirement:
        return replace(self, starts=load(self.starts))

    def bad(self, values: torch.Tensor) -> torch.Tensor:
        size = values.shape[-1]
        starts = self.starts.to(values.device).long().clamp(0, size)
        goes_on = values.new_ones(*values.shape[:-1], size + 1).scatter(-1, starts, 0).bool()
        return (values.diff(prepend=values[..., :1]) <= 0) & goes_on[..., :size]

    def describe(self, values: torch.Tensor, position: list[int], count: int) -> Breach:
        return Breach(self, values, int(values[tuple(position)]), position, count, None)


@dataclass(frozen=True)
class End(Requirement):
    """A requirement on the first or the last value of each row."""

    column: int = 0

    def bad(self, values: torch.Tensor) -> torch.Tensor:
        columns = torch.arange(values.shape[-1], device=values.device)
        return super().bad(values) & (columns == self.column % values.shape[-1])
