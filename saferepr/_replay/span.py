"""What lets a replay tell the fault from another broken rule."""

from __future__ import annotations

import hashlib
import ntpath
from collections.abc import Sequence
from typing import Any

import torch

from saferepr._places import Location, users_location
from saferepr._record.evidence import gather
from saferepr._record.recall import scopes_of
from saferepr._record.saferepr_wrappers import Watch
from saferepr._record.views import host_bytes, plain_torch
from saferepr._state import session


def operand_digest(values: torch.Tensor) -> str:
    with plain_torch():
        memory, buffer = host_bytes(values.numel() * values.element_size())
        memory.view(values.dtype).copy_(values.flatten())
    return hashlib.sha256(buffer).hexdigest()


def places_ruled_out() -> list[dict[str, Any]]:
    """The lines whose calls had marks, which would have told if one of them were the culprit."""
    if (evidence := gather()) is None:
        return []
    suspects = {s.location for marked in evidence.unreadable for s in scopes_of(marked.call)[-1:]}
    return [place.to_dict() for place in session.part(Watch).ledger.marked_places() - suspects]


def is_at(found: Location | None, wanted: dict[str, Any] | None) -> bool:
    """It goes by base name, since the file may have come from another machine."""
    if found is None or wanted is None:
        return wanted is None
    is_same_file = ntpath.basename(found.file) == ntpath.basename(wanted["file"])
    return bool(is_same_file and found.line == wanted["line"])


class Span:
    """Follows a replay into and out of the stretch in which an unknown fault lies."""

    def __init__(self, diagnosis: dict[str, Any], ruled_out: list[dict[str, Any]]) -> None:
        self._after, self._before = diagnosis.get("after"), diagnosis.get("before")
        self._ruled_out, self._is_past = ruled_out, False

    def holds(self, stack: Sequence[Location]) -> bool:
        """Tell it of every call that has a rule, in order."""
        if not (stack and any(is_at(stack[-1], place) for place in self._ruled_out)):
            return not self._is_past and self._is_between_the_lines(stack)
        user = users_location(stack)
        if self._after and is_at(user, self._after):
            self._is_past = False
        elif self._before and is_at(user, self._before):
            self._is_past = True
        return False

    def _is_between_the_lines(self, stack: Sequence[Location]) -> bool:
        """Lines can be ordered only within one function, and only if no loop came round between."""
        after, before = self._after, self._before
        if not (after and before) or after["function"] != before["function"]:
            return True
        lines = [at.line for at in stack if at.function == after["function"]]
        if not lines or after["line"] >= before["line"]:
            return True
        return any(after["line"] <= line <= before["line"] for line in lines)
