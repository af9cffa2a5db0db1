"""Judges an attempt against the diagnosed fault, and says what differed."""

from __future__ import annotations

import math
import re
from dataclasses import replace

import torch

from saferepr._base.places import Location, users_location
from saferepr._base.text import listed, one_line, size_text
from saferepr._inspect.diagnosis.diagnosis import ONLY_ON_A_GPU, json_number
from saferepr._inspect.diagnosis.target import causes, of_traceback
from saferepr._inspect.display.numbers import number_text
from saferepr._replay.faultfile.loading import NotInThisTorchError
from saferepr._replay.faultfile.manifest import Manifest, Start, kind_of_fault
from saferepr._replay.faultfile.placeholder import PlaceholderError
from saferepr._replay.faultfile.proof import operand_digest
from saferepr._replay.run.attempt import Attempt
from saferepr._replay.run.following.backward_results import BadResult
from saferepr._replay.run.following.inspector import Finding, InputChanged
from saferepr._replay.run.following.span import is_at
from saferepr._replay.run.result import EditVerdict, Origin, Outcome, Result
from saferepr._replay.run.triton_bounds import KernelError, TooSlowError

# Torch has no class or code for these errors, so their texts are all that tells them apart.
_NO_KERNEL = re.compile(r"not implemented for|Could not run '|Unsupported dtype")
_NO_TRAINER = "is not attached to a `Trainer`"


def _lacks_a_kernel(error: BaseException) -> bool:
    return isinstance(error, NotInThisTorchError) or bool(_NO_KERNEL.search(str(error)))


def limit_met_by(error: BaseException | None) -> str | None:
    """The limit of a replay that caused `error`, which the program would then not have raised."""
    for cause in causes(error):
        is_refusal = isinstance(cause, (PermissionError, PlaceholderError, TooSlowError))
        if is_refusal or _lacks_a_kernel(cause):
            return one_line(str(cause))
        if _NO_TRAINER in str(cause):
            return "Lightning's Trainer is not saved with its module"
    return None


def _same_value(found: float, wanted: float | str | None) -> bool:
    if isinstance(found, float) and isinstance(wanted, float):
        return math.isclose(found, wanted, rel_tol=1e-3)  # The CPU rounds differently.
    return json_number(found) == wanted


def _is_the_fault(finding: Finding, manifest: Manifest, any_value: bool = False) -> bool:
    diagnosis = manifest["diagnosis"]
    if diagnosis is None or finding.is_in_doubt:
        return False
    if diagnosis["kind"] == "non-finite":  # The program broke no rule.
        return False
    if diagnosis["kind"] == "unknown":
        return finding.in_span
    is_on_the_way = any(is_at(line, diagnosis["user"]) for line in finding.stack)
    if diagnosis["kind"] == "kernel-fault":
        return is_on_the_way
    if not (any_value or _same_value(finding.breach.value, diagnosis.get("value"))):
        return False
    if manifest.get("in_graph"):  # The compiler has other operators, and knows fewer lines.
        return is_on_the_way
    is_on_the_line = is_at(users_location(finding.stack), diagnosis["user"])
    return is_on_the_line and finding.operator == diagnosis.get("operator")


def _is_the_kernels_fault(error: BaseException, attempt: Attempt) -> bool:
    diagnosis, inspector = attempt.file.manifest["diagnosis"], attempt.inspector
    if not (isinstance(error, KernelError) and diagnosis and diagnosis["kind"] == "kernel-fault"):
        return False
    taints = inspector.stand_ins, inspector.unsure
    is_in_doubt = any(taint.affect(tensor) for taint in taints for tensor in error.read)
    return not is_in_doubt and any(is_at(line, diagnosis["user"]) for line in stack_of(attempt))


def _is_the_programs_error(error: BaseException, attempt: Attempt) -> bool:
    """Whether it is the error without a diagnosis that the file was saved for."""
    saved, line = attempt.file.manifest.get("error"), users_location(stack_of(attempt))
    if not (saved and line and attempt.loaded) or attempt.stand_ins or limit_met_by(error):
        return False
    return type(error).__name__ == saved["type"] and is_at(line, saved["place"])


def bad_result_of(attempt: Attempt) -> BadResult | None:
    """The first NaN or infinity that a backward pass of the attempt has left."""
    results = attempt.inspector.results
    return results.first if results else None


def _has_the_programs_nan(attempt: Attempt) -> bool:
    diagnosis, result = attempt.file.manifest["diagnosis"], bad_result_of(attempt)
    if not (diagnosis and diagnosis["kind"] == "non-finite" and result):
        return False
    return result.symptom == diagnosis["operand"] and not result.is_in_doubt


def breaks_the_culprits_rule(attempt: Attempt) -> bool:
    """Whether the attempt fails as the program did, though perhaps on another value."""
    if finding := attempt.inspector.finding:
        return _is_the_fault(finding, attempt.file.manifest, any_value=True)
    return outcome_of(attempt) == "reproduced"


def may_be_the_fault(attempt: Attempt) -> bool:
    """Whether only unsure inputs keep the attempt from being a reproduction."""
    if (finding := attempt.inspector.finding) is None or not finding.from_unsure:
        return False
    return _is_the_fault(replace(finding, from_unsure=False), attempt.file.manifest)


def finding_like_the_devices(attempt: Attempt) -> Finding | None:
    """The attempt's broken rule, if its operand is bad just as the device's was.

    Doubtful inputs may have had a part in the operand, so only a certain origin is of use.
    """
    finding, manifest = attempt.inspector.finding, attempt.file.manifest
    if finding is None or (diagnosis := manifest["diagnosis"]) is None:
        return None
    if not _is_the_fault(replace(finding, from_stand_in=False, from_unsure=False), manifest):
        return None
    breach = finding.breach
    if breach.values.is_floating_point():  # The CPU rounds differently.
        is_same = (breach.position, breach.count) == (diagnosis["position"], diagnosis["count"])
    else:
        is_same = manifest.get("operand_digest") == operand_digest(breach.values)
    return finding if is_same or outcome_of(attempt) == "reproduced" else None


def error_of(attempt: Attempt) -> BaseException | None:
    """The attempt's error. A broken rule counts even if the user's code has caught it."""
    if finding := attempt.inspector.finding:
        return finding.error
    result = (
        bad_result_of(attempt) if kind_of_fault(attempt.file.manifest) == "non-finite" else None
    )
    return result.error if result else attempt.error


def stack_of(attempt: Attempt) -> list[Location]:
    if finding := attempt.inspector.finding:
        return finding.stack
    if origin := origin_to_stop_at(attempt):
        assert origin.birth
        return list(origin.birth.stack)
    error = error_of(attempt)
    return of_traceback(error.__traceback__).stack if error else []


def origin_to_stop_at(attempt: Attempt) -> Origin | None:
    """The line that made the NaN for which the attempt has ended."""
    result = bad_result_of(attempt)
    origin = result.origin if result and result.error is error_of(attempt) else None
    return origin if origin and origin.birth and origin.is_certain else None


def outcome_of(attempt: Attempt) -> Outcome:
    finding, error = attempt.inspector.finding, error_of(attempt)
    if finding:
        is_fault = _is_the_fault(finding, attempt.file.manifest)
        return "reproduced" if is_fault else "other-error"
    if error is None:
        return "unsupported" if kind_of_fault(attempt.file.manifest) in ONLY_ON_A_GPU else "passed"
    if _is_the_kernels_fault(error, attempt) or _has_the_programs_nan(attempt):
        return "reproduced"
    if _is_the_programs_error(error, attempt):
        return "reproduced"
    return "unsupported" if not attempt.loaded or limit_met_by(error) else "other-error"


def title_of(start: Start) -> str:
    return f"the {start['kind']} at {Location.of(start['location']).short}"


def summary_of(attempt: Attempt) -> str:
    """Why the search went on past this attempt."""
    finding, error, title = attempt.inspector.finding, error_of(attempt), title_of(attempt.start)
    if isinstance(error, InputChanged):
        return f"{title} changes one of its own inputs at line {error.line}"
    if error is None:
        return f"{title} passed{_because(attempt)}"
    if finding and finding.from_stand_in:
        return f"{title} broke a rule, but on values that come from a stand-in"
    if finding and not finding.in_span:
        return f"{title} broke a rule, but the device did not stop at this call"
    if finding and finding.from_unsure:
        return f"{title} broke a rule, but on unsure values"
    if attempt.loaded and (limit := limit_met_by(error)):
        return f"{title} met a limit of the replay: {limit}"
    verb = "raised" if attempt.loaded else "could not be loaded:"
    return f"{title} {verb} {one_line(f'{type(error).__name__}: {error}')}"


def _because(attempt: Attempt) -> str:
    found = differences(attempt)
    return f" ({'; '.join(found)})" if found else ""


def differences(attempt: Attempt) -> list[str]:
    manifest, found = attempt.file.manifest, []
    if attempt.stand_ins:
        found.append("it ran on stand-ins")
    if attempt.inspector.used_random:
        found.append("the CPU draws other random numbers")
    if attempt.start["modes"]["autocast"] or any("16" in t["dtype"] for t in manifest["tensors"]):
        found.append("half precision rounds differently on the CPU")
    if any("cache" in path.lower() or "past_key" in path for path in attempt.inputs):
        found.append("the call may already have extended its cache")
    if str(manifest.get("torch")).partition("+")[0] != torch.__version__.partition("+")[0]:
        found.append(f"the file is from torch {manifest.get('torch')}")
    return found


def _why_it_passed(attempt: Attempt) -> list[str]:
    kind = kind_of_fault(attempt.file.manifest)
    notes = [f"what differed: {'; '.join(found)}"] if (found := differences(attempt)) else []
    if kind == "kernel-fault":
        return [*notes, "a race, or a kernel that has changed its own inputs, does not repeat here"]
    if kind == "unknown":
        return [
            "a CPU run cannot show a fault inside a custom kernel, nor one in an earlier iteration",
            *notes,
            "try CUDA_LAUNCH_BLOCKING=1, or `saferepr run --mode guard` without torch.compile",
        ]
    if kind == "non-finite":
        return notes
    if kind is None and attempt.file.manifest.get("error"):
        return ["the program's error did not come again", *notes]
    if kind is None:
        return ["there was no fault to reproduce", *notes]
    return [*notes, "`saferepr run --mode guard` stops at the culprit with every tensor intact"]


def _notes(attempt: Attempt, outcome: str, edit: EditVerdict | None) -> list[str]:
    manifest, error, notes = attempt.file.manifest, error_of(attempt), []
    if over := [path for path in attempt.stand_ins if path not in attempt.lost]:
        budget = size_text(manifest.get("budget", 0))
        notes.append(f"stand-ins (zeros) for what exceeded the budget of {budget}: {listed(over)}")
    if absent := attempt.lost:
        notes.append(f"stand-ins (zeros) for what was lost or never computed: {listed(absent)}")
    if unsure := [path for path, source in attempt.inputs.items() if source == "unsure"]:
        notes.append(f"unsure inputs, which may hold leftovers: {listed(unsure)}")
    if attempt.placeholders:
        notes.append(f"placeholders were used for: {listed(attempt.placeholders)}")
    if error and _lacks_a_kernel(error):
        notes.append(
            "the CPU lacks a kernel for this; a wider dtype is not tried, as it hides faults"
        )
    elif attempt.loaded and outcome == "unsupported" and (limit := limit_met_by(error)):
        notes.insert(0, f"the error is the replay's, and not the program's: {limit}")
    if outcome == "unsupported" and not error:
        what = ONLY_ON_A_GPU[kind_of_fault(manifest) or ""]
        return [f"a CPU run cannot show {what}: every tensor is on the CPU", *notes]
    if edit:  # The verdict on the edit is the answer, and guesses at other causes would blur it.
        return notes
    if outcome == "passed":
        return notes + _why_it_passed(attempt)
    if outcome == "other-error" and manifest["diagnosis"]:
        notes.append(_why_it_is_another(attempt))
    return notes


def _why_it_is_another(attempt: Attempt) -> str:
    if (finding := attempt.inspector.finding) and not finding.in_span:
        return "this is not the fault: the device did not stop at this call"
    if may_be_the_fault(attempt):
        return "this may be the fault, or only leftovers: the value comes from unsure inputs"
    return f"this is not the diagnosed fault{_because(attempt)}"


def result_of(attempt: Attempt, edit: EditVerdict | None = None) -> Result:
    error, outcome = error_of(attempt), outcome_of(attempt)
    finding = attempt.inspector.finding
    return Result(
        outcome=outcome,
        notes=_notes(attempt, outcome, edit),
        start=attempt.start["kind"],
        title=title_of(attempt.start),
        error=error,
        stack=stack_of(attempt),
        inputs=attempt.inputs,
        stand_ins=attempt.stand_ins,
        nan_origin=_nan_origin(attempt),
        origin=None if not finding or finding.is_in_doubt else finding.origin,
        bad_value=_bad_value(finding),
        edited=attempt.project.edited,
        edit=edit,
        had_a_fault=bool(attempt.file.manifest["diagnosis"] or attempt.file.manifest.get("error")),
    )


def _bad_value(finding: Finding | None) -> str:
    if finding is None or finding.nan_origin:
        return "NaN or infinity"
    return f"the value {number_text(finding.breach.value, finding.breach.values.dtype)}"


def _nan_origin(attempt: Attempt) -> Origin | None:
    finding, non_finite = attempt.inspector.finding, attempt.inspector.non_finite
    if finding is None:
        first = non_finite.first if non_finite else None
        if result := bad_result_of(attempt):  # An earlier one may have done no harm.
            first = result.origin
        return first if first and first.is_certain else None
    return None if finding.is_in_doubt else finding.nan_origin
