"""What a hint may rest on."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from saferepr._watch.operators.requirements import Breach


@dataclass(frozen=True)
class Case:
    operator: str
    function: str  # This is what the line called, such as `one_hot` for a `scatter`.
    breach: Breach
    names: list[str]  # The program has these for the operand, and for what it indexes.
    callers: list[str]
    is_recomputed: bool  # Activation checkpointing was running it again.
    has_record: bool
    surroundings: Iterable[tuple[str, object]]  # These named objects may hold weights.
