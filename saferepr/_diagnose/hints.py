"""The likely cause of a bad operand, where the values themselves support one."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from saferepr._diagnose.names import tensors_in
from saferepr._evidence import sources
from saferepr._rules.requirements import Breach, RowSums

_WEIGHTS_READ = 1 << 30
_NAN_AS_INTEGER = (-(2**63), -(2**31))
_POSITION_TABLE = re.compile(r"(^|[._])(pos|wpe)", re.IGNORECASE)


@dataclass(frozen=True)
class Case:
    operator: str
    breach: Breach
    module: str | None
    surroundings: Iterable[tuple[str, object]]  # These named objects may hold weights.

    @property
    def size(self) -> int | None:
        """Of what is indexed, if the operand is an index."""
        allowed = self.breach.allowed
        is_index = self.breach.requirement.is_index
        return int(allowed.max) + 1 if is_index and allowed and allowed.max is not None else None


def _not_finite(case: Case) -> str | None:
    if math.isfinite(case.breach.value):
        return None
    if weight := _non_finite_weight(case.surroundings):
        return (
            f"{weight} already holds NaN or infinity, so the cause is earlier: "
            "look at the last step's loss and gradients"
        )
    if case.breach.value == -math.inf and case.operator == "multinomial":
        return "these look like logits; multinomial takes probabilities, so apply softmax first"
    what = "NaN" if math.isnan(case.breach.value) else "infinity"
    return f"the {what} was made before this operator; a replay looks for the line that made it"


def _non_finite_weight(surroundings: Iterable[tuple[str, object]]) -> str | None:
    read = 0
    for name, tensor in tensors_in(surroundings):
        if isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point():
            if (read := read + tensor.numel() * tensor.element_size()) > _WEIGHTS_READ:
                break
            if sources.source_of(tensor) in ("live", "rescued"):
                values = sources.values_of(tensor)
                if values is not None and not values.float().isfinite().all():
                    return name
    return None


def _not_probabilities(case: Case) -> str | None:
    if isinstance(case.breach.requirement, RowSums) and case.operator == "multinomial":
        return "every choice in this row was masked out or underflowed to zero"
    if case.operator == "multinomial":
        return "negative values suggest logits; multinomial takes probabilities"
    if case.operator != "binary_cross_entropy":
        return None
    if case.breach.requirement.operand == "target":
        return "the mask seems to be 0 to 255: divide it" if case.breach.value == 255 else None
    if abs(case.breach.value - 0.5) < 0.51:
        return "the value is barely outside the range, as after rounding: clamp it"
    return "if these are logits, use binary_cross_entropy_with_logits or apply a sigmoid"


def _cast_from_nan(case: Case) -> str | None:
    if case.size is None or case.breach.value not in _NAN_AS_INTEGER:
        return None
    return "this is what NaN or infinity becomes when it is cast to an integer"


def _rounded(case: Case) -> str | None:
    """Above 256 (2048), bfloat16 (float16) skips integers: many exact values are no accident."""
    if case.size is None or not case.size <= case.breach.value <= case.size * 1.01:
        return None
    distinct = case.breach.values.unique().double()
    for dtype, name, exact in ((torch.bfloat16, "bfloat16", 256), (torch.float16, "float16", 2048)):
        if (distinct > exact).sum() >= 16 and distinct.to(dtype).double().equal(distinct):
            return (
                f"every index is a {name} number, so they seem to have been rounded in half "
                "precision; keep them as integers"
            )
    return None


def _not_ignored(case: Case) -> str | None:
    value, allowed = case.breach.value, case.breach.allowed
    if case.size is None or allowed is None:
        return None
    if allowed.also is None:
        padding = value == -100
        return (
            "-100 marks labels to ignore, which only losses know: mask them first"
            if padding
            else None
        )
    if value == -100 or (value == 255 and case.size < 255):
        return f"{value} usually marks labels to ignore, but ignore_index is {allowed.also}"
    if value == -1:
        return (
            f"if -1 marks labels to ignore, pass ignore_index=-1 (it is {allowed.also}); "
            "if 1 was subtracted, the labels already started at 0"
        )
    return None


def _positions(case: Case) -> str | None:
    values = case.breach.values
    if case.size is None or case.breach.value < case.size or not values.dim():
        return None
    consecutive = values.shape[-1] > 3 and bool((values.diff() == 1).all())
    named = bool(_POSITION_TABLE.search(case.module or ""))
    if case.operator in ("nll_loss", "multi_margin_loss") or not (consecutive or named):
        return None
    return (
        f"these look like positions, up to {int(values.max())}: the sequence is longer than the "
        f"{case.size} that there is room for; truncate it"
    )


def _past_the_end(case: Case) -> str | None:
    values, size, allowed = case.breach.values.long(), case.size, case.breach.allowed
    if size is None or allowed is None or case.breach.value < size:
        return None
    counted = values if allowed.also is None else values[values != allowed.also]
    lowest, highest = int(counted.min()), int(counted.max())
    if case.operator in ("nll_loss", "multi_margin_loss"):
        if highest == size and lowest >= 1 and counted.numel() > 1:
            return (
                f"no label here is 0 and the highest is {size}: if they start at 1, subtract 1; "
                f"otherwise the model needs {size + 1} outputs"
            )
        return f"classes count from 0, so the model needs at least {highest + 1} outputs"
    if case.operator in ("embedding", "embedding_bag"):
        rows = f"the table needs at least {highest + 1} rows"
        if highest == size:
            return f"{size} is one past the last row, as when a token is added: {rows}"
        return f"{rows}, or the ids come from another vocabulary"
    return f"{size} is one past the end: indices count from 0" if highest == size else None


_HINTS: tuple[Callable[[Case], str | None], ...] = (
    *(_not_finite, _not_probabilities, _cast_from_nan, _rounded),
    *(_not_ignored, _positions, _past_the_end),
)


def hint_for(case: Case) -> str | None:
    return next(filter(None, (hint(case) for hint in _HINTS)), None)
