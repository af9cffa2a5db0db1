"""Prints one report for one fault, and then saves its fault file."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from saferepr._contain import contained, swallow
from saferepr._device import devices
from saferepr._diagnose import finder
from saferepr._diagnose import target as targets
from saferepr._diagnose.diagnosis import Diagnosis, Row, facts_of, report_of, row_lines
from saferepr._errors import SafereprError
from saferepr._faultfile import state_folder
from saferepr._interrupts import ignoring, ours
from saferepr._state import session
from saferepr._text import say

_MISMATCH_BUDGET = 64 << 20  # Its replay can show nothing, so its tensors are not worth a wait.
_REPORTED = "_saferepr_reported"
_SEE_DOCTOR = "failed in saferepr itself; `saferepr doctor` shows the error"


class Reporter:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.has_reported_fault = False
        self.report_lies_above = False


def take(error: BaseException | None, wait: float = 2.0) -> Diagnosis | None:
    """The diagnosis, unless it has been given out before."""
    reporter = session.part(Reporter)
    with reporter.lock:
        if (diagnosis := finder.diagnose(error, wait)) is None:
            return None
        is_mismatch = facts_of(diagnosis).kind == "device-mismatch"
        if cause := targets.guard_error(error) or (is_mismatch and targets.mismatch_error(error)):
            reported, vars(cause)[_REPORTED] = _REPORTED in vars(cause), True
        else:
            reported, reporter.has_reported_fault = reporter.has_reported_fault, True
        return None if reported else diagnosis


def report(
    error: BaseException | None, frame: FrameType | None = None, is_unprompted: bool = False
) -> None:
    """Never raises an error of its own. Without an error, `frame` is where the program stands."""
    reporter = session.part(Reporter)
    with contained("the report"), reporter.lock, _termination_deferred():
        if diagnosis := _take_or_apologise(error):
            with ignoring(Exception):  # It may be closed.
                sys.stdout.flush()
            rank = state_folder.rank()
            say("\n" + report_of(diagnosis, prefix="" if rank is None else f"[rank {rank}] "))
            for line in row_lines(save(diagnosis, error, frame)):
                say(line)
            reporter.report_lies_above = is_unprompted
        elif reporter.report_lies_above and targets.device_error(error):
            reporter.report_lies_above = False
            say("\nThe report of saferepr on this fault is further up, ahead of this traceback.")


def _take_or_apologise(error: BaseException | None) -> Diagnosis | None:
    try:
        return take(error)
    except ours(Exception):
        reporter = session.part(Reporter)
        if not reporter.has_reported_fault and devices.dead():
            reporter.has_reported_fault = True
            say(f"\nsaferepr: the device has faulted, but the diagnosis {_SEE_DOCTOR}")
        raise


def save(
    diagnosis: Diagnosis, error: BaseException | None, frame: FrameType | None = None
) -> list[Row]:
    """Save the fault file if the settings ask for one. Returns the report's last row."""
    settings = session.settings
    wanted = not session.has_debugger if settings.save is None else settings.save
    if not (wanted or settings.save_as):
        return []
    try:
        path = _write(diagnosis, error, frame)
    except ours(OSError, SafereprError) as failure:
        return [Row("note", f"no fault file was saved: {failure}")]
    except KeyboardInterrupt:
        return [Row("note", "no fault file was saved: interrupted")]
    except ours(Exception) as failure:
        swallow(failure, "saving fault files")
        return [Row("note", f"no fault file was saved: it {_SEE_DOCTOR}")]
    return [Row("replay", f"saferepr replay {quoted_path(path)}")]


def _write(diagnosis: Diagnosis, error: BaseException | None, frame: FrameType | None) -> Path:
    from saferepr._faultfile.saving import write_fault_file

    budget, chosen = session.settings.budget, session.settings.save_as
    if facts_of(diagnosis).kind == "device-mismatch":
        budget = min(budget, _MISMATCH_BUDGET)
    target = targets.of_frame(frame) if frame else targets.Target([])
    if error and (error.__traceback__ or not frame):
        target = targets.of_error(error)
    path = _for_rank(chosen, state_folder.rank()) if chosen else state_folder.new_path()
    write_fault_file(path, target, diagnosis, budget)
    if not chosen:
        state_folder.prune()
    return path


def _for_rank(path: Path, rank: int | None) -> Path:
    return path if rank is None else path.with_stem(f"{path.stem}-rank{rank}")


def quoted_path(path: Path) -> str:
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(str(path))


@contextmanager
def _termination_deferred() -> Iterator[None]:
    """torchrun ends every rank as soon as one has exited, which may be in mid-report."""
    previous = signal.getsignal(signal.SIGTERM)
    if threading.get_ident() != threading.main_thread().ident or previous is None:
        yield
        return
    pending = []
    try:
        signal.signal(signal.SIGTERM, lambda number, frame: pending.append(number))
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        if pending:
            signal.raise_signal(signal.SIGTERM)
