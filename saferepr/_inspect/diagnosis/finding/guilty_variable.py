"""The bad element in the user's own terms: a variable, and a position in it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from saferepr._inspect.diagnosis.finding.suspects import Suspect
from saferepr._inspect.evidence.bad_elements import (
    MOST_POSITIONS,
    bad_positions,
    positions_in_operand,
)
from saferepr._watch.operators.requirements import Breach


@dataclass(frozen=True)
class GuiltyVariable:
    suspect: Suspect
    positions: torch.Tensor  # It has a row of indices for each bad element, the first one first.

    @property
    def position(self) -> list[int]:
        return [int(index) for index in self.positions[0]]

    def mask(self, breach: Breach, values: torch.Tensor) -> torch.Tensor:
        """Which of the variable's `values` are bad."""
        if len(self.positions) == MOST_POSITIONS:  # The list of positions was cut short.
            return breach.requirement.bad(values)
        is_bad = torch.zeros(values.shape, dtype=torch.bool)
        is_bad[tuple(self.positions.T)] = True
        return is_bad

    def __str__(self) -> str:
        return self.suspect.name + (str(self.position) if self.position else "")


def guilty_variable(
    breach: Breach, frames: list[list[Suspect]], may_be_original: Callable[[Suspect], bool]
) -> GuiltyVariable | None:
    """The variable that holds the bad element, in the innermost frame that has one."""
    if not len(bad := positions_in_operand(breach)):
        return None
    for suspects in ([each for each in frame if each.qualifier is not None] for frame in frames):
        if sharing := list(_sharing_memory(breach, suspects)):
            return _clearest(sharing)
        originals = filter(may_be_original, suspects)
        copied = [found for each in originals if (found := _as_original(breach, bad, each))]
        # Of two different tensors with the same values, either may be the original.
        if len({found.suspect.view.address for found in copied}) == 1:
            return _clearest(copied)
        if copied:
            return None
    return None


def _sharing_memory(breach: Breach, suspects: list[Suspect]) -> Iterator[GuiltyVariable]:
    for suspect in suspects:
        assert suspect.access.read
        positions = bad_positions(suspect.view, suspect.access.read, breach, with_first=True)
        if len(positions):
            yield GuiltyVariable(suspect, positions)


def _clearest(found: list[GuiltyVariable]) -> GuiltyVariable:
    """The variable that the line names, unless it is only another one with fewer dimensions."""
    elements = found[0].suspect.view.elements
    alike = [each for each in found if each.suspect.view.elements == elements]
    return max(alike, key=lambda each: sum(size > 1 for size in each.suspect.view.shape))


def _as_original(breach: Breach, bad: torch.Tensor, suspect: Suspect) -> GuiltyVariable | None:
    """The suspect as the guilty variable, if the operand is a copy of it in every element."""
    operand, shape = breach.values.flatten(), suspect.view.shape
    is_near_in_size = len(operand) <= suspect.view.elements <= 2 * len(operand)
    if not (suspect.is_on_the_line and is_near_in_size) or suspect.view.dtype.is_complex:
        return None
    if (values := suspect.values()) is None:
        return None
    flat = (bad * torch.tensor(breach.values.contiguous().stride(), dtype=torch.long)).sum(-1)
    for origins in _rearrangements(shape):
        if len(origins) == len(operand) and (origins[flat] >= 0).all():
            ours, theirs = operand[origins >= 0].double(), values.flatten()[origins[origins >= 0]]
            if torch.allclose(ours, theirs.double(), rtol=0, atol=0, equal_nan=True):
                every = torch.ones(shape, dtype=torch.bool).nonzero()
                return GuiltyVariable(suspect, every[origins[flat]])
    return None


def _rearrangements(shape: tuple[int, ...]) -> Iterator[torch.Tensor]:
    """For each usual way to copy a tensor, where each element of the copy came from, or -1."""
    places = torch.arange(math.prod(shape)).view(shape)
    yield places.flatten()
    if not shape:
        return
    # Language models shift their labels by one, and some pad the end again.
    yield places[..., 1:].flatten()
    yield places[..., :-1].flatten()
    yield torch.nn.functional.pad(places[..., 1:], (0, 1), value=-1).flatten()
    if len(shape) > 1:
        yield places[1:].flatten()
        yield places.transpose(0, 1).flatten()
