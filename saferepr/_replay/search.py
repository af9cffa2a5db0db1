"""Tries a fault file's starts in order, until one gives the diagnosed fault."""

from __future__ import annotations

import linecache
from collections.abc import Iterator
from typing import NamedTuple

import torch

from saferepr._diagnose.source_code import source_of
from saferepr._diagnose.target import of_traceback
from saferepr._faultfile.fault_file import OPTIONS, FaultFile
from saferepr._faultfile.loading import dtype_named
from saferepr._faultfile.manifest import Start, kind_of_fault
from saferepr._faultfile.options import restore_options
from saferepr._places import Cells, short_path
from saferepr._replay.attempt import Attempt
from saferepr._replay.inspector import InputChanged
from saferepr._replay.isolation.confinement import Confinement
from saferepr._replay.isolation.cpu_only import make_cuda_mean_cpu
from saferepr._replay.result import Result, unsupported
from saferepr._replay.verdict import may_be_the_fault, result_of, summary_of, title_of
from saferepr._rewind import environment
from saferepr._state import session
from saferepr._text import listed

_BEST_FIRST = ("reproduced", "passed", "other-error", "unsupported")


class _Tried(NamedTuple):
    result: Result
    attempt: Attempt

    @property
    def rank(self) -> float:
        """A broken rule that may be the fault tells the user more than a run that passed."""
        return 0.5 if may_be_the_fault(self.attempt) else _BEST_FIRST.index(self.result.outcome)


class Search:
    """Turns this process into the replay's, for good."""

    def __init__(self, file: FaultFile, scratch: str) -> None:
        self._file = file
        self._notes = list(file.manifest["skipped"])
        self._confinement = Confinement(scratch)
        self.scratch = self._confinement.scratch
        environment.restore(file.manifest["environment"])
        make_cuda_mean_cpu()
        torch.set_default_dtype(dtype_named(file.manifest.get("default_dtype", "float32")))
        session.part(Cells).learn_from(file.manifest["cells"].get)
        for name, source in file.manifest["sources"].items():
            if not source_of(name):  # It is a notebook's cell, or a file of another machine.
                linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name

    def fresh(self, start: Start, cut: int) -> Attempt:
        self.scratch.forget()
        if start["kind"] != "operator":
            restore_options(self._file.read(OPTIONS))
        return Attempt(self._file, start, cut)

    def run(self) -> tuple[Result, Attempt | None]:
        """The result, and the attempt that it describes."""
        # Only the best attempt is kept, since each holds its own copy of the tensors.
        best: _Tried | None = None
        summaries: list[str] = []
        is_searching = kind_of_fault(self._file.manifest) not in (None, "device-mismatch")
        for attempt in self._attempts():
            tried = _Tried(result_of(attempt), attempt)
            tried.result.notes += self._side_effects()
            summaries.append(summary_of(attempt))
            # Without a fault to look for, the first start that runs is the answer.
            is_answer = not is_searching and _is_conclusive(attempt)
            if best is None or is_answer or tried.rank < best.rank:
                best = tried
            if is_answer or tried.result.outcome == "reproduced":
                break
        if best is None:
            return unsupported(*self._notes or ["no frame of the user's could be replayed"]), None
        summaries.remove(summary_of(best.attempt))
        best.result.notes += [*self._notes, *dict.fromkeys(summaries)]
        return best

    def _side_effects(self) -> list[str]:
        written, refused = self.scratch.written, self._confinement.refused
        notes = [f"kept in a scratch folder: changes to {listed([*map(short_path, written)], 3)}"]
        return (notes if written else []) + [
            f"the replay was not allowed to {each}" for each in refused
        ]

    def _attempts(self) -> Iterator[Attempt]:
        python = self._file.manifest["environment"]["python"]
        for start in self._file.manifest["starts"]:
            if start["kind"] != "operator" and python != environment.python_version():
                self._notes.append(f"{title_of(start)} needs Python {python}, which saved it")
                continue
            cuts = start["cuts"] if start["kind"] == "frame" else [0]
            while cuts:
                (attempt := self.fresh(start, cuts[0])).run()
                if not isinstance(attempt.error, InputChanged):
                    yield attempt
                cuts = _later_cuts(attempt, cuts[1:])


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
    has_culprit = kind_of_fault(attempt.file.manifest) == "bad-operand"
    return cuts[-1:] if has_culprit else []
