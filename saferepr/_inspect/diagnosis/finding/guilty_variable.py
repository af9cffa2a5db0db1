"""The bad element in the user's own terms: a variable, and a position in it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from saferepr._inspect.diagnosis.finding.suspects import Suspect
from saferepr._inspect.evidence.bad_elements import bad_positions, positions_in_operand
from saferepr._watch.operators.requirements import Breach


@dataclass(frozen=True)
class GuiltyVariable:
    suspect: Suspect
    positions: torch.Tensor  # It has a row of indices for each bad element, the first one first.

    @property
    def position(self) -> list[int]:
        return [int(index) for index in self.positions[0]]

    def __str__(self) -> str:
        return self.suspect.name + (str(self.position) if self.position else "")


def guilty_variable(breach: Breach, frames: list[list[Suspect]]) -> GuiltyVariable | None:
    """In the innermost frame that has one."""
    if not len(bad := positions_in_operand(breach)):
        return None
    for suspects in frames:
        if sharing := list(_sharing_memory(breach, suspects)):
            return _clearest(sharing)
        copied = [found for each in suspects if (found := _as_original(breach, bad, each))]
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
    """The one that the line names, unless that is only another with fewer dimensions."""
    elements = found[0].suspect.view.elements
    alike = [each for each in found if each.suspect.view.elements == elements]
    return max(alike, key=lambda each: sum(size > 1 for size in each.suspect.view.shape))


def _as_original(breach: Breach, bad: torch.Tensor, suspect: Suspect) -> GuiltyVariable | None:
    """Whether the operand is a copy of it, in every one of its elements."""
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
