"""What a hint may rest on."""

from __future__ import annotations

from dataclasses import dataclass

from saferepr._inspect.diagnosis.finding.weights import BadWeight
from saferepr._watch.operators.requirements import Breach


@dataclass(frozen=True)
class Case:
    operator: str
    function: str  # This is what the line called, such as `one_hot` for a `scatter`.
    breach: Breach
    operand_words: set[str]  # These occur in the program's names for the operand.
    indexed_words: set[str]  # These occur in its names for what the operand indexes.
    indexed_shape: tuple[int, ...]
    callers: list[str]
    is_in_library: bool  # The user cannot change the arguments of the call.
    is_recomputed: bool  # Activation checkpointing was running it again.
    has_record: bool
    bad_weight: BadWeight | None
