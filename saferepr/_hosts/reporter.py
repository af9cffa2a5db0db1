"""Prints one report for one fault, and then saves its fault file."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

from saferepr import _saferepr_untraced
from saferepr._contain import contained
from saferepr._diagnose import finder
from saferepr._diagnose import target as targets
from saferepr._diagnose.diagnosis import Diagnosis, Row, report_of, row_lines
from saferepr._errors import SafereprError
from saferepr._hosts.settings import current
from saferepr._text import say

_MISMATCH_BUDGET = 64 << 20  # its replay can show nothing, so its tensors are not worth a wait
_REPORTED = "_saferepr_reported"

_lock = threading.RLock()
_fault_reported = False


def take(error: BaseException | None, wait: float = 2.0) -> Diagnosis | None:
    """The diagnosis, unless it has been given out before."""
    global _fault_reported
    with _lock:
        if (diagnosis := finder.diagnose(error, wait)) is None:
            return None
        is_mismatch = diagnosis.to_dict()["kind"] == "device-mismatch"
        if cause := targets.guard_error(error) or (is_mismatch and targets.mismatch_error(error)):
            reported, vars(cause)[_REPORTED] = _REPORTED in vars(cause), True
        else:
            reported, _fault_reported = _fault_reported, True
        return None if reported else diagnosis


def report(error: BaseException | None, frame: FrameType | None = None) -> None:
    """Never raises. Without an error, `frame` is where the program stands."""
    from saferepr._replay.state_folder import rank

    with contained(), _lock, _termination_deferred():
        if diagnosis := take(error):
            with suppress(Exception):  # it may be closed
                sys.stdout.flush()
            say("\n" + report_of(diagnosis, prefix="" if rank() is None else f"[rank {rank()}] "))
            for line in row_lines(save(diagnosis, error, frame)):
                say(line)


def save(
    diagnosis: Diagnosis, error: BaseException | None, frame: FrameType | None = None
) -> list[Row]:
    """Save the fault file if the settings ask for one. Returns the report's last row."""
    wanted = not _saferepr_untraced.debugging if current.save is None else current.save
    if not (wanted or current.save_as):
        return []
    from saferepr._replay import state_folder
    from saferepr._replay.saving import write_fault_file

    budget, target = current.budget, targets.Target([])
    if diagnosis.to_dict()["kind"] == "device-mismatch":
        budget = min(budget, _MISMATCH_BUDGET)
    if error or frame:
        target = targets.of_error(error) if error else targets.of_frame(frame or sys._getframe())
    try:
        path = (
            _for_rank(current.save_as, state_folder.rank())
            if current.save_as
            else state_folder.new_path()
        )
        write_fault_file(path, target, diagnosis, budget)
    except (OSError, SafereprError) as failure:
        return [("note", f"no fault file was saved: {failure}")]
    except KeyboardInterrupt:
        return [("note", "no fault file was saved: interrupted")]
    if not current.save_as:
        state_folder.prune()
    return [("replay", f"saferepr replay {quoted_path(path)}")]


def _for_rank(path: Path, rank: int | None) -> Path:
    return path if rank is None else path.with_stem(f"{path.stem}-rank{rank}")


def quoted_path(path: Path) -> str:
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(str(path))


@contextmanager
def _termination_deferred() -> Iterator[None]:
    """torchrun ends every rank as soon as one has exited, which may be in mid-report."""
    previous = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or previous is None:
        yield
        return
    pending = []
    signal.signal(signal.SIGTERM, lambda number, frame: pending.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        if pending:
            signal.raise_signal(signal.SIGTERM)
