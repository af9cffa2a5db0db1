"""Tries a fault file's starts in order, until one gives the diagnosed fault."""

from __future__ import annotations

import itertools
import linecache
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from saferepr._base.places import Cells, short_path
from saferepr._base.source_code import source_of
from saferepr._base.state import session
from saferepr._base.text import listed
from saferepr._inspect.diagnosis.target import of_traceback
from saferepr._replay.faultfile.fault_file import OPTIONS, FaultFile
from saferepr._replay.faultfile.loading import dtype_named
from saferepr._replay.faultfile.manifest import Start, kind_of_fault
from saferepr._replay.faultfile.options import restore_options
from saferepr._replay.restart import environment
from saferepr._replay.restart.soundness import Flow
from saferepr._replay.run.attempt import Attempt
from saferepr._replay.run.inspector import InputChanged
from saferepr._replay.run.isolation.confinement import Confinement
from saferepr._replay.run.isolation.cpu_only import make_cuda_mean_cpu
from saferepr._replay.run.project import Project
from saferepr._replay.run.result import Origin, Result, unsupported
from saferepr._replay.run.triton_bounds import interpret_kernels
from saferepr._replay.run.verdict import (
    finding_like_the_devices,
    may_be_the_fault,
    outcome_of,
    result_of,
    summary_of,
    title_of,
)

_BEST_FIRST = ("reproduced", "passed", "other-error", "unsupported")
_UNTESTED = (
    "an edit lies before the saved inputs, or off the way from them to the culprit, "
    "so a replay cannot test it: run the program again"
)


class _Tried(NamedTuple):
    result: Result
    attempt: Attempt

    @property
    def rank(self) -> float:
        """The lowest wins. What has run the user's edit beats what has not."""
        if self.is_fixed:
            return -math.inf
        if self.attempt.edits_run and self.result.outcome != "unsupported":
            return -len(self.attempt.edits_run)
        if self.result.outcome == "reproduced":
            # Real values beat zeros, and any of the user's code beats the lone operator.
            return 0.2 if self.result.start == "operator" else 0.1 if self.attempt.lost else 0
        # A broken rule that may be the fault tells the user more than a run that passed.
        return 0.5 if may_be_the_fault(self.attempt) else _BEST_FIRST.index(self.result.outcome)

    @property
    def is_fixed(self) -> bool:
        return self.result.outcome == "passed" and self.attempt.has_run_an_edit


class Search:
    """Turns this process into the replay's, for good."""

    def __init__(self, file: FaultFile, scratch: str) -> None:
        self._file = file
        self._project = Project(file.manifest)
        self._notes = list(file.manifest["skipped"])
        self._confinement = Confinement(scratch)
        self.scratch = self._confinement.scratch
        environment.restore(file.manifest["environment"])
        make_cuda_mean_cpu()
        interpret_kernels()
        torch.set_default_dtype(dtype_named(file.manifest.get("default_dtype", "float32")))
        session.part(Cells).learn_from(file.manifest["cells"].get)
        for name, source in file.manifest["sources"].items():
            if not source_of(name):  # It is a notebook's cell, or a file of another machine.
                linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name

    def fresh(self, start: Start, cut: int, follow: float | None = None) -> Attempt:
        self.scratch.forget()
        if start["kind"] != "operator":
            restore_options(self._file.read(OPTIONS), self._project.is_set_by_an_edit)
        return Attempt(self._file, self._project, start, cut, follow)

    def run(self) -> tuple[Result, Attempt | None]:
        """The result, and the attempt that it describes."""
        if problem := self._project.syntax_error():
            return replace(unsupported(problem), edited=self._project.edited), None
        # Only the best attempt is kept, since each holds its own copy of the tensors.
        best: _Tried | None = None
        summaries: list[str] = []
        origins: list[Origin] = []
        is_searching = kind_of_fault(self._file.manifest) not in (None, "device-mismatch")
        diagnosed = (self._file.manifest["diagnosis"] or {"value": None}).get("value")
        follow = diagnosed if isinstance(diagnosed, (int, float)) else None
        for attempt in self._attempts(self._file.manifest["starts"], follow):
            if isinstance(attempt.error, InputChanged):
                summaries.append(summary_of(attempt))
                continue
            tried = _Tried(result_of(attempt), attempt)
            origins += _certain_origins(attempt)
            tried.result.notes += self._side_effects()
            summaries += [] if tried.result.outcome == "reproduced" else [summary_of(attempt)]
            # Without a fault to look for, the first start that runs is the answer.
            is_answer = not is_searching and _is_conclusive(attempt)
            if best is None or is_answer or tried.rank < best.rank:
                best = tried
            is_found = tried.result.outcome == "reproduced" and not attempt.lost
            is_found &= not self._has_untested_edits(tried)
            if is_answer or is_found or tried.is_fixed:
                break
        if best is None:
            return unsupported(*self._notes or ["no frame of the user's could be replayed"]), None
        others = [summary for summary in summaries if summary != summary_of(best.attempt)]
        reasons = [*self._notes, *dict.fromkeys(others)]
        if best.result.start == "operator":
            first, *reasons = reasons or ["none of your own code was on the stack"]
            reasons.insert(0, f"only the operator was replayed: {first}")
        best.result.notes += reasons
        best.result.edited = self._project.edited
        if not best.is_fixed and self._has_untested_edits(best):
            best.result.notes.insert(0, _UNTESTED)
        if best.result.outcome == "reproduced":
            self._look_further_back(best, origins)
        return best

    def _has_untested_edits(self, tried: _Tried) -> bool:
        return len(tried.attempt.edits_run) < len(self._project.edited_statements)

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
        if not (result.nan_origin or math.isfinite(value)):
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


def _certain_origins(attempt: Attempt) -> list[Origin]:
    finding = finding_like_the_devices(attempt)
    return [finding.origin] if finding and finding.origin and finding.origin.is_certain else []


def _is_conclusive(attempt: Attempt) -> bool:
    """An error that the replay's own limits caused is a reason to start later."""
    return attempt.loaded and not (
        attempt.error and (attempt.placeholders or isinstance(attempt.error, PermissionError))
    )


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
