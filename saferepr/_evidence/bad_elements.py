"""Which elements of a tensor broke the rule. It may be any view of the culprit's operand."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from saferepr._device.interface import UnreadableError
from saferepr._recorder.views import Read, View
from saferepr._rules.requirements import Breach
from saferepr._state import session

_MOST = 1 << 20


@dataclass
class Suspicion:
    """The broken rule that the user is looking into, at a debugger's stop or in a notebook."""

    breach: Breach | None = None


def operand_view(breach: Breach) -> View | None:
    operand = breach.requirement.tensor
    return operand if isinstance(operand, View) else View.of(operand)


def bad_positions(view: View, read: Read, breach: Breach | None = None) -> torch.Tensor:
    """A row of indices into `view` for each of them, in the operand's order."""
    none = torch.empty(0, len(view.shape), dtype=torch.long)
    breach = breach or session.part(Suspicion).breach
    operand = operand_view(breach) if breach else None
    if not (breach and operand and operand.dtype == view.dtype and operand.overlaps(view)):
        return none
    bad = breach.requirement.bad(breach.values)
    if bad.shape != breach.values.shape:  # The rule is about whole rows, or about a total.
        return none
    in_operand = bad.nonzero()[:_MOST]
    offsets = (in_operand * torch.tensor(operand.strides, dtype=torch.long)).sum(-1)
    positions, is_inside = _positions(
        view, offsets + (operand.address - view.address) // view.itemsize
    )
    if not is_inside.any():
        return none
    # Since the rule was broken, the memory may have been written, or given to another tensor.
    was = breach.values[tuple(in_operand[is_inside][0].tolist())]
    try:
        now = view.part(*positions[is_inside][0].tolist()).values(read)
    except UnreadableError:
        return none
    return positions[is_inside] if now == was or (now != now and was != was) else none


def _positions(view: View, offsets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The index of the element at each offset, and whether there is one."""
    strides = view.strides or ()
    positions = torch.zeros(len(offsets), len(strides), dtype=torch.long)
    for axis in sorted(range(len(strides)), key=strides.__getitem__, reverse=True):
        if strides[axis]:
            positions[:, axis] = (offsets // strides[axis]).clamp(0, view.shape[axis] - 1)
            offsets = offsets - positions[:, axis] * strides[axis]
    return positions, offsets == 0
