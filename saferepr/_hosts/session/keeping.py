"""Keeps what the settings ask for after a fault, and gives the report's last rows."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

from saferepr._base.contain import swallow
from saferepr._base.errors import SafereprError
from saferepr._base.interrupts import ours
from saferepr._base.state import session
from saferepr._base.storing.atomic import Writing
from saferepr._base.text import command_line, listed, say, size_text
from saferepr._hosts.session import crashes
from saferepr._inspect.diagnosis import target as targets
from saferepr._inspect.diagnosis.diagnosis import (
    ONLY_ON_A_GPU,
    Diagnosis,
    Kind,
    Row,
    alarm_of,
    facts_of,
)
from saferepr._replay.faultfile import state_folder
from saferepr._replay.faultfile.last_rows import add_last_rows
from saferepr._watch.device import devices

SEE_DOCTOR = "failed in saferepr itself; `saferepr doctor` shows the error"

_MISMATCH_BUDGET = 64 << 20  # Its replay can show nothing, so its tensors are not worth a wait.
_SECONDS_BETWEEN_LINES = 2.0
# These errors leave the device alive, and get a checkpoint only if they end the training.
_ORDINARY: tuple[Kind | None, ...] = (None, "device-mismatch", "out-of-memory")


class _Progress:
    """Shows how far a checkpoint is, in whole lines, since a job's output is a log."""

    def __init__(self) -> None:
        self._due = 0.0

    def start(self) -> None:
        self._due = time.monotonic() + _SECONDS_BETWEEN_LINES

    def show(self, done: int, total: int) -> None:
        session.part(Writing).go_on()
        if time.monotonic() >= self._due and done < total:
            say(f"saferepr: writing the checkpoint, {size_text(done)} of {size_text(total)}")
            self.start()


def keep(
    diagnosis: Diagnosis | None, error: BaseException | None, frame: FrameType | None = None
) -> Iterator[Row]:
    """Write the files. The fault file comes first, so a full disk costs only the checkpoint.

    Without a diagnosis, `error` is a crash of some other kind.
    """
    kind = facts_of(diagnosis).kind if diagnosis else None
    target = targets.of_frame(frame) if frame else targets.Target([])
    if error and (error.__traceback__ or not frame):
        target = targets.of_error(error)
    fault_files: list[Path] = []
    if _wants_fault_file(kind, error):
        yield from _attempt("fault file", lambda: _fault_file(target, diagnosis, fault_files))
    has_work_to_lose = kind not in _ORDINARY or (crashes.is_crash(error) and crashes.has_trained())
    if (path := session.settings.checkpoint) and has_work_to_lose:
        yield from (rows := _attempt("checkpoint", lambda: _checkpoint(path, target, diagnosis)))
        for fault_file in fault_files:
            add_last_rows(fault_file, rows)


def _wants_fault_file(kind: Kind | None, error: BaseException | None) -> bool:
    settings = session.settings
    if kind is None:
        return bool(settings.save_as) and crashes.deserves_fault_file(error)
    is_worth_a_file = not session.has_debugger and kind != "out-of-memory"
    return bool(settings.save_as or (is_worth_a_file if settings.save is None else settings.save))


def _attempt(what: str, write: Callable[[], list[Row]]) -> list[Row]:
    try:
        return write()
    except ours(OSError, SafereprError) as failure:
        cause = str(failure)
    except KeyboardInterrupt:
        cause = "interrupted"
    except ours(Exception) as failure:
        swallow(failure, f"saving {what}s")
        cause = f"it {SEE_DOCTOR}"
    return [Row("note", f"no {what} was saved: {cause}")]


def _fault_file(
    target: targets.Target, diagnosis: Diagnosis | None, written: list[Path]
) -> list[Row]:
    from saferepr._replay.faultfile.saving import write_fault_file

    chosen = session.settings.save_as
    budget = session.settings.budget if chosen else state_folder.budget_of_this_rank()
    if (kind := facts_of(diagnosis).kind if diagnosis else None) == "device-mismatch":
        budget = min(budget, _MISMATCH_BUDGET)
    path = _for_this_rank(chosen) if chosen else state_folder.new_path()
    written.append(write_fault_file(path, target, diagnosis, budget))
    if not chosen:
        state_folder.prune()
    # The weights from before a step are gone, so what that step has done cannot be replayed.
    is_past = (alarm := alarm_of(diagnosis)) and not alarm.bad_pass
    command = "show" if is_past or kind in ONLY_ON_A_GPU else "replay"
    return [Row(command, command_line(["saferepr", command, str(path)]))]


def _checkpoint(path: Path, target: targets.Target, diagnosis: Diagnosis | None) -> list[Row]:
    from saferepr._inspect.checkpoint.standing import spelled
    from saferepr._inspect.checkpoint.writing import write_checkpoint

    (progress := _Progress()).start()
    is_rank = state_folder.rank() is not None
    written = write_checkpoint(_for_this_rank(path), target, diagnosis, progress.show, is_rank)
    when = "the fault" if devices.any_known_dead() else "the error"
    saved = [f"a checkpoint of {listed(written.names)}, as at {when}"]
    if written.missing:
        saved = [
            f"no whole checkpoint: {written.path} lacks all or part of {listed(written.missing)}"
        ]
    elif not written.resuming_lines:
        saved[0] += f", in {written.path}"
    if written.resuming_lines and written.last_step:
        saved += [
            f"its last step had {spelled(written.last_step)}: go on with the batch after that"
        ]
    lines = written.resuming_lines
    return [
        Row("saved", saved[0]),
        *(Row("", text) for text in saved[1:]),
        *(Row("note", note) for note in written.notes),
        *(Row("resume", line) for line in lines[:1]),
        *(Row("", line) for line in lines[1:]),
    ]


def _for_this_rank(path: Path) -> Path:
    rank = state_folder.rank()
    return path if rank is None else path.with_stem(f"{path.stem}-rank{rank}")
