"""Tells whether a replayed call lies where the device stopped."""

from __future__ import annotations

import ntpath
from collections.abc import Sequence

from saferepr._base.places import Location, Place, users_location
from saferepr._inspect.diagnosis.diagnosis import DiagnosisDict


def is_at(found: Location | None, wanted: Place | None) -> bool:
    """Whether two places agree. Files go by base name, since one may be another machine's."""
    if found is None or wanted is None:
        return wanted is None
    is_same_file = ntpath.basename(found.file) == ntpath.basename(wanted["file"])
    return is_same_file and found.line == wanted["line"]


class SuspectStretch:
    """Follows a replay into and out of the stretch in which an unknown fault lies."""

    def __init__(self, diagnosis: DiagnosisDict, ruled_out: list[Place]) -> None:
        self._after, self._before = diagnosis.get("after"), diagnosis.get("before")
        self._ruled_out, self._is_past = ruled_out, False

    def holds(self, stack: Sequence[Location]) -> bool:
        """Whether a call lies in the stretch. Ask for every call that has a rule, in order."""
        if not (stack and any(is_at(stack[-1], place) for place in self._ruled_out)):
            return not self._is_past and self._is_between_the_lines(stack)
        user = users_location(stack)
        if self._after and is_at(user, self._after):
            self._is_past = False
        elif self._before and is_at(user, self._before):
            self._is_past = True
        return False

    def _is_between_the_lines(self, stack: Sequence[Location]) -> bool:
        """Whether a call may lie between the two lines, if they are in order in one function."""
        after, before = self._after, self._before
        if not (after and before) or after["function"] != before["function"]:
            return True
        lines = [at.line for at in stack if at.function == after["function"]]
        if not lines or after["line"] >= before["line"]:
            return True
        return any(after["line"] <= line <= before["line"] for line in lines)
