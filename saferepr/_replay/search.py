"""Tries a fault file's starts in order, until one gives the diagnosed fault."""

from __future__ import annotations

import linecache
from collections.abc import Iterator
from typing import Any

import torch

from saferepr import _places
from saferepr._diagnose.source_code import source_of
from saferepr._diagnose.target import of_traceback
from saferepr._places import short_path
from saferepr._replay import environment
from saferepr._replay.attempt import Attempt
from saferepr._replay.fault_file import OPTIONS, FaultFile
from saferepr._replay.loading import dtype_named
from saferepr._replay.options import restore_options
from saferepr._replay.result import unsupported
from saferepr._replay.saferepr_confinement import Confinement
from saferepr._replay.saferepr_cpu_only import make_cuda_mean_cpu
from saferepr._replay.saferepr_inspector import InputChanged
from saferepr._replay.verdict import may_be_the_fault, result_of, summary_of, title_of
from saferepr._text import listed

_BEST_FIRST = ("reproduced", "passed", "other-error", "unsupported")


class Search:
    """Turns this process into the replay's, for good."""

    def __init__(self, file: FaultFile, scratch: str) -> None:
        self._file = file
        self._notes = list(file.manifest["skipped"])
        self._confinement = Confinement(scratch)
        environment.restore(file.manifest["environment"])
        make_cuda_mean_cpu()
        torch.set_default_dtype(dtype_named(file.manifest.get("default_dtype", "float32")))
        _places.cell_name = file.manifest["cells"].get
        for name, source in file.manifest["sources"].items():
            if not source_of(name):  # a notebook's cell, or a file of another machine
                linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name

    def fresh(self, start: dict[str, Any], cut: int) -> Attempt:
        self._confinement.scratch.forget()
        if "pickle" in start:
            restore_options(self._file.read(OPTIONS))
        return Attempt(self._file, start, cut)

    def run(self) -> tuple[dict[str, Any], Attempt | None]:
        """The result, and the attempt that it describes."""
        diagnosis = self._file.manifest["diagnosis"] or {}
        best: tuple[dict[str, Any], Attempt] | None = None
        summaries: list[tuple[Attempt | None, str]] = []
        for attempt in self._attempts():
            result = result_of(attempt)
            result["notes"] += self._side_effects()
            if best is None or _rank(result, attempt) < _rank(*best):
                best = result, attempt
            summaries.append((attempt if attempt is best[1] else None, summary_of(attempt)))
            # Without a fault to look for, the first start that runs is the answer.
            is_searching = diagnosis.get("kind") not in (None, "device-mismatch")
            if result["outcome"] == "reproduced" or (not is_searching and _is_conclusive(attempt)):
                best = result, attempt
                break
        if best is None:
            return unsupported(*self._notes or ["no frame of the user's could be replayed"]), None
        others = dict.fromkeys(summary for attempt, summary in summaries if attempt is not best[1])
        best[0]["notes"] += [*self._notes, *others]
        return best

    def _side_effects(self) -> list[str]:
        written, refused = self._confinement.scratch.written, self._confinement.refused
        notes = [f"kept in a scratch folder: changes to {listed([*map(short_path, written)], 3)}"]
        return (notes if written else []) + [
            f"the replay was not allowed to {each}" for each in refused
        ]

    def _attempts(self) -> Iterator[Attempt]:
        python = self._file.manifest["environment"]["python"]
        for start in self._file.manifest["starts"]:
            if "pickle" in start and python != environment.python_version():
                self._notes.append(f"{title_of(start)} needs Python {python}, which saved it")
                continue
            cuts = start.get("cuts", [0])
            while cuts:
                (attempt := self.fresh(start, cuts[0])).run()
                if not isinstance(attempt.error, InputChanged):
                    yield attempt
                cuts = _later_cuts(attempt, cuts[1:])


def _rank(result: dict[str, Any], attempt: Attempt) -> float:
    """A broken rule that may be the fault tells the user more than a run that passed."""
    return 0.5 if may_be_the_fault(attempt) else _BEST_FIRST.index(result["outcome"])


def _is_conclusive(attempt: Attempt) -> bool:
    """An error that the replay's own limits caused is a reason to start later."""
    return attempt.loaded and not (
        attempt.error and (attempt.placeholders or isinstance(attempt.error, PermissionError))
    )


def _later_cuts(attempt: Attempt, cuts: list[int]) -> list[int]:
    """Those past the step that went wrong. If none did, only the last is worth a try."""
    if not (cuts and attempt.loaded):
        return []
    error, steps = attempt.error, attempt.outline.steps
    stack = of_traceback(error.__traceback__).stack if error else []
    line = error.line if isinstance(error, InputChanged) else stack[0].line if stack else None
    if line is not None and line < steps[-1].statement.lineno:
        return [cut for cut in cuts if steps[cut].statement.lineno > line]
    has_culprit = (attempt.file.manifest["diagnosis"] or {}).get("kind") == "bad-operand"
    return cuts[-1:] if has_culprit else []
