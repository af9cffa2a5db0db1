"""Decides which diagnosis applies."""

from __future__ import annotations

import weakref

from saferepr._diagnose.bad_operand import diagnose_culprit
from saferepr._diagnose.diagnosis import Diagnosis
from saferepr._diagnose.mismatch import diagnose_mismatch
from saferepr._diagnose.target import device_error, guard_error, mismatch_error, raised_at
from saferepr._diagnose.unknown import diagnose_unknown
from saferepr._places import Location
from saferepr._record.evidence import Evidence, gather

_BUSY_SECONDS = 2.0

# A fault surfaces once, however many errors follow it.
_found: weakref.WeakKeyDictionary[Evidence, tuple[Location | None, Diagnosis]] = (
    weakref.WeakKeyDictionary()
)


def diagnose(error: BaseException | None, wait: float = _BUSY_SECONDS) -> Diagnosis | None:
    if refused := guard_error(error):
        return refused.diagnosis
    if evidence := gather(wait):
        return _of_fault(evidence, raised_at(device_error(error)))
    mismatch = mismatch_error(error)
    return diagnose_mismatch(mismatch) if mismatch else None


def _of_fault(evidence: Evidence, surfaced: Location | None) -> Diagnosis:
    if evidence not in _found or (surfaced and not _found[evidence][0]):
        if evidence.culprit:
            _found[evidence] = surfaced, diagnose_culprit(evidence.culprit, surfaced)
        else:
            _found[evidence] = surfaced, diagnose_unknown(evidence, surfaced)
    return _found[evidence][1]
