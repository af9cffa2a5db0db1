"""Tries a fault file's starts in order, until one gives the diagnosed fault."""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from saferepr._base.places import Cells, Location, short_path
from saferepr._base.source_code import is_in_training_loop
from saferepr._base.state import session
from saferepr._base.text import listed
from saferepr._inspect.diagnosis.diagnosis import ONLY_ON_A_GPU
from saferepr._inspect.diagnosis.target import causes, of_traceback
from saferepr._replay.faultfile.fault_file import OPTIONS, FaultFile
from saferepr._replay.faultfile.loading import dtype_named
from saferepr._replay.faultfile.manifest import Start, kind_of_fault
from saferepr._replay.faultfile.options import restore_options
from saferepr._replay.restart import environment
from saferepr._replay.restart.soundness import Flow
from saferepr._replay.run.attempt import Attempt
from saferepr._replay.run.edits import EditedStatement
from saferepr._replay.run.experiment import (
    Rerun,
    fails_further_on,
    judge,
    left_out_of,
    verdict_on_failure,
)
from saferepr._replay.run.following.inspector import InputChanged
from saferepr._replay.run.isolation.confinement import Confinement
from saferepr._replay.run.isolation.cpu_only import make_cuda_mean_cpu
from saferepr._replay.run.project import Project
from saferepr._replay.run.result import EditVerdict, Origin, Result, unsupported
from saferepr._replay.run.triton_bounds import interpret_kernels
from saferepr._replay.run.verdict import (
    finding_like_the_devices,
    may_be_the_fault,
    outcome_of,
    result_of,
    summary_of,
    title_of,
)
from saferepr._replay.run.versions import Versions

_BEST_FIRST = ("reproduced", "passed", "other-error", "unsupported")
_BEST_VERDICT_FIRST = ("fixes", "still-fails", "other-error")


class _Tried(NamedTuple):
    result: Result
    attempt: Attempt

    @property
    def rank(self) -> float:
        """The lowest wins. An attempt that has tested the user's edit beats one that has not."""
        if self.result.edit in _BEST_VERDICT_FIRST:
            return _BEST_VERDICT_FIRST.index(self.result.edit) - len(_BEST_VERDICT_FIRST)
        if self.result.left_out:
            return -0.5  # The part of the edit that could run gets past the culprit.
        if self.result.outcome == "reproduced":
            # Real values beat zeros, and any of the user's code beats the lone operator.
            return 0.2 if self.result.start == "operator" else 0.1 if self.attempt.lost else 0
        # A broken rule that may be the fault tells the user more than a run that passed.
        return 0.5 if may_be_the_fault(self.attempt) else _BEST_FIRST.index(self.result.outcome)

    @property
    def is_final(self) -> bool:
        if self.result.edit:
            return self.result.edit in ("fixes", "still-fails") or self.attempt.goes_on
        return self.result.outcome == "reproduced" and not self.attempt.lost


class Search:
    """Turns this process into the replay's, for good."""

    def __init__(self, file: FaultFile, scratch: str) -> None:
        self._file = file
        self._file_then = copy.copy(file)
        self._file_then.manifest = copy.deepcopy(file.manifest)
        self._project = Project(file.manifest)
        self._project_then = Project(self._file_then.manifest, with_edits=False)
        self._notes = list(file.manifest["skipped"])
        self._confinement = Confinement(scratch)
        self.scratch = self._confinement.scratch
        environment.restore(file.manifest["environment"])
        make_cuda_mean_cpu()
        interpret_kernels()
        # Lightning saves a module without its Trainer, and would blame the user for that.
        warnings.filterwarnings("ignore", r"You are trying to `self\.log\(\)`")
        torch.set_default_dtype(dtype_named(file.manifest.get("default_dtype", "float32")))
        session.part(Cells).learn_from(file.manifest["cells"].get)
        project = self._project
        self._versions = Versions(project.texts_now, project.texts_then, project.edited)

    def fresh(self, start: Start, cut: int, follow: float | None = None) -> Attempt:
        return self._prepared(Attempt(self._file, self._project, start, cut, follow))

    def _prepared(self, attempt: Attempt) -> Attempt:
        self.scratch.forget()
        if attempt.start["kind"] != "operator":
            restore_options(self._file.read(OPTIONS), attempt.project.is_set_by_an_edit)
        return attempt

    def _judged(self, attempt: Attempt, tests_edits: bool) -> _Tried:
        def run_new(seed: int) -> Attempt:
            again = Attempt(self._file, self._project, attempt.start, attempt.cut, seed=seed)
            self._prepared(again).run()
            return again

        def run_old(seed: int) -> Attempt:
            place = self._file.manifest["starts"].index(attempt.start)
            start = self._file_then.manifest["starts"][place]
            old = Attempt(self._file_then, self._project_then, start, attempt.cut, seed=seed)
            with self._versions.as_it_ran():
                self._prepared(old).run()
            return old

        side_effects, verdict, left_out = self._side_effects(), None, list[EditedStatement]()
        if tests_edits:
            # The user has seen what the code prints, and need not see it for each trial.
            with contextlib.redirect_stdout(io.StringIO()):
                verdict, attempt = judge(attempt, run_old, run_new)
                if verdict == "fixes":
                    verdict, attempt, left_out = self._beyond_the_culprit(attempt, run_old)
        result = result_of(attempt, verdict)
        result.left_out = list(dict.fromkeys(edit.location.short for edit in left_out))
        result.notes += side_effects
        return _Tried(result, attempt)

    def _beyond_the_culprit(
        self, passed: Attempt, run_old: Rerun
    ) -> tuple[EditVerdict, Attempt, list[EditedStatement]]:
        """The verdict on code that gets past the culprit, its run, and the edits left out."""
        # The training loop's last cut holds the fewest statements that could be unsound to repeat.
        start, cut = [(passed.start, passed.cut), *self.outer_frames(passed)][-1]
        later = self.fresh(start, cut)
        later.seed, later.goes_on = passed.seed, True
        if start["kind"] == "frame" and fails_further_on(later):
            return verdict_on_failure(later, run_old), later, []
        left_out = left_out_of(passed, later)
        return "untested" if left_out else "fixes", passed, left_out

    def run(self) -> tuple[Result, Attempt | None]:
        """The result, and the attempt that it describes."""
        if problem := self._project.syntax_error():
            return replace(unsupported(problem), edited=self._project.edited), None
        # Only the best attempt is kept, since each holds its own copy of the tensors.
        best: _Tried | None = None
        summaries: list[tuple[Start, str]] = []
        origins: list[Origin] = []
        is_searching = kind_of_fault(self._file.manifest) not in (None, *ONLY_ON_A_GPU)
        diagnosed = (self._file.manifest["diagnosis"] or {"value": None}).get("value")
        follow = diagnosed if isinstance(diagnosed, (int, float)) else None
        for attempt in self._attempts(self._file.manifest["starts"], follow):
            if isinstance(attempt.error, InputChanged):
                summaries.append((attempt.start, summary_of(attempt)))
                continue
            tried = self._judged(attempt, is_searching and bool(self._project.edited_statements))
            origins += _certain_origins(attempt)
            if tried.result.outcome != "reproduced":
                summaries.append((attempt.start, summary_of(tried.attempt)))
            # Without a fault to look for, the first start that runs is the answer.
            is_answer = not is_searching and _is_conclusive(attempt)
            if best is None or is_answer or tried.rank < best.rank:
                best = tried
            if is_answer or tried.is_final:
                break
        if best is None:
            return unsupported(*self._notes or ["no frame of the user's could be replayed"]), None
        if best.result.edit is None:
            best.result.notes += self._why_not_from_elsewhere(best.attempt.start, summaries)
        if best.result.outcome == "reproduced":
            self._look_further_back(best, origins)
        return best

    def _why_not_from_elsewhere(self, used: Start, summaries: list[tuple[Start, str]]) -> list[str]:
        others = [summary for start, summary in summaries if start is not used]
        reasons = [*self._notes, *dict.fromkeys(others)]
        if used["kind"] != "operator":
            return reasons
        first, *reasons = reasons or ["none of your own code was on the stack"]
        return [f"only the operator was replayed: {first}", *reasons]

    def outer_frames(self, found: Attempt) -> Iterator[tuple[Start, int]]:
        """The training loop's start, with its first and last cuts, unless `found` began there."""
        if not (found.start["kind"] == "frame" and _is_training(found.start)):
            for start in self._file.manifest["starts"]:
                if start["kind"] == "frame" and start is not found.start and _is_training(start):
                    yield from (
                        (start, cut)
                        for cut in dict.fromkeys(start["cuts"][:1] + start["cuts"][-1:])
                    )

    def _look_further_back(self, best: _Tried, origins: list[Origin]) -> None:
        """Looks for the line that made the value, which may lie in an earlier step or a caller."""
        result, attempt, finding = best.result, best.attempt, best.attempt.inspector.finding
        if finding is None or (result.origin and result.origin.location):
            return
        value, starts = finding.breach.value, self._file.manifest["starts"]
        further = [s for s in starts[starts.index(attempt.start) + 1 :] if s["kind"] == "frame"]
        # The CPU's value may differ from the device's, which was the one that was followed.
        again = [] if result.origin or attempt.follow == value else [attempt.start]
        others = self._attempts([*again, *further], value if math.isfinite(value) else None)
        found = itertools.chain(
            origins, itertools.chain.from_iterable(map(_certain_origins, others))
        )
        result.origin = next((o for o in found if o.location), next(iter(origins), result.origin))
        is_an_input = result.origin is not None and result.origin.input is not None
        if not math.isfinite(value) and (is_an_input or not result.nan_origin):
            result.nan_origin, result.bad_value = result.origin, Result.bad_value

    def _side_effects(self) -> list[str]:
        written, refused = self.scratch.written, self._confinement.refused
        notes = [f"kept in a scratch folder: changes to {listed([*map(short_path, written)], 3)}"]
        return (notes if written else []) + [
            f"the replay was not allowed to {each}" for each in refused
        ]

    def _attempts(self, starts: list[Start], follow: float | None) -> Iterator[Attempt]:
        python = self._file.manifest["environment"]["python"]
        for start in starts:
            if start["kind"] != "operator" and python != environment.python_version():
                self._notes.append(f"{title_of(start)} needs Python {python}, which saved it")
                continue
            cuts = start["cuts"] if start["kind"] == "frame" else [0]
            while cuts:
                (attempt := self.fresh(start, cuts[0], follow)).run()
                yield attempt
                cuts = _later_cuts(attempt, cuts[1:])


def _is_training(start: Start) -> bool:
    return is_in_training_loop(Location.of(start["location"]))


def _certain_origins(attempt: Attempt) -> list[Origin]:
    finding = finding_like_the_devices(attempt)
    return [finding.origin] if finding and finding.origin and finding.origin.is_certain else []


def _is_conclusive(attempt: Attempt) -> bool:
    """Whether the attempt ran as the program would. If not, a later start may."""
    is_limited = attempt.placeholders or any(
        isinstance(cause, PermissionError) for cause in causes(attempt.error)
    )
    return attempt.loaded and not (attempt.error and is_limited)


def _later_cuts(attempt: Attempt, cuts: list[int]) -> list[int]:
    """The cuts past the step that went wrong or needed a lost input, or else only the last."""
    if not (cuts and attempt.loaded) or attempt.start["kind"] != "frame":
        return []
    error, steps = attempt.error, attempt.outline.steps
    stack = of_traceback(error.__traceback__).stack if error else []
    line = error.line if isinstance(error, InputChanged) else stack[0].line if stack else None
    if line is not None and line < steps[-1].statement.lineno:
        firsts = {cut: attempt.project.outline_of(attempt.start, cut).steps[0] for cut in cuts}
        return [cut for cut, step in firsts.items() if step.statement.lineno > line]
    if lost := {re.split(r"\W", path)[0] for path in attempt.lost}:
        outlines = {cut: attempt.project.outline_of(attempt.start, cut) for cut in cuts}
        if whole := [c for c, each in outlines.items() if lost.isdisjoint(Flow(each.steps).inputs)]:
            return whole
    has_culprit = kind_of_fault(attempt.file.manifest) == "bad-operand"
    return cuts[-1:] if has_culprit and outcome_of(attempt) != "reproduced" else []
