"""Which elements of a tensor broke the rule. It may be any view of the culprit's operand."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from saferepr._base.state import session
from saferepr._base.views import Read, View
from saferepr._watch.device.interface import UnreadableError
from saferepr._watch.operators.requirements import Breach

MOST_POSITIONS = 1 << 20


@dataclass
class Suspicion:
    """The broken rule that the user is looking into, at a debugger's stop or in a notebook."""

    breach: Breach | None = None


def operand_view(breach: Breach) -> View | None:
    operand = breach.requirement.tensor
    return operand if isinstance(operand, View) else View.of(operand)


def positions_in_operand(breach: Breach) -> torch.Tensor:
    """A row of indices for each bad element. A rule about whole rows or a total has none."""
    bad = breach.requirement.bad(breach.values)
    if bad.shape != breach.values.shape:
        return torch.empty(0, breach.values.dim(), dtype=torch.long)
    return bad.nonzero()[:MOST_POSITIONS]


def bad_positions(
    view: View, read: Read, breach: Breach | None = None, with_first: bool = False
) -> torch.Tensor:
    """A row of indices into `view` for each bad element that lies in it.

    With `with_first`, the result is empty unless the first bad element is among them.
    """
    none = torch.empty(0, len(view.shape), dtype=torch.long)
    breach = breach or session.part(Suspicion).breach
    operand = operand_view(breach) if breach else None
    if not (breach and operand and operand.dtype == view.dtype and operand.overlaps(view)):
        return none
    in_operand = positions_in_operand(breach)
    positions, is_inside = positions_at(view, operand, in_operand)
    if not is_inside[: 1 if with_first else None].any():
        return none
    # Since the rule was broken, the memory may have been written, or given to another tensor.
    was = breach.values[tuple(in_operand[is_inside][0].tolist())]
    try:
        now = view.part(*positions[is_inside][0].tolist()).values(read)
    except UnreadableError:
        return none
    return positions[is_inside] if now == was or (now != now and was != was) else none


def positions_at(
    view: View, other: View, in_other: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Where elements of `other` lie in `view`, which shares its memory, and whether they do."""
    offsets = (in_other * torch.tensor(other.strides, dtype=torch.long)).sum(-1)
    offsets += (other.address - view.address) // view.itemsize
    strides = view.strides or ()
    positions = torch.zeros(len(offsets), len(strides), dtype=torch.long)
    for axis in sorted(range(len(strides)), key=strides.__getitem__, reverse=True):
        if strides[axis]:
            positions[:, axis] = (offsets // strides[axis]).clamp(0, view.shape[axis] - 1)
            offsets -= positions[:, axis] * strides[axis]
    return positions, offsets == 0
