"""The one place where saferepr's own failures are kept from the program, and kept on record."""

from __future__ import annotations

import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from saferepr._base.interrupts import ignoring, ours
from saferepr._base.state import session
from saferepr._base.storing.folders import state_folder
from saferepr._base.storing.secrets import Secrets
from saferepr._base.text import one_line

_LONGEST_LOG = 20


class Failures:
    """The first error of each part of saferepr that has failed in this process."""

    def __init__(self) -> None:
        self.by_part: dict[str, str] = {}


def swallow(error: Exception, part: str) -> None:
    """Keep an error of `part` from the program, unless SAFEREPR_DEBUG asks to see it."""
    if os.environ.get("SAFEREPR_DEBUG"):
        raise error
    if part in (failures := session.part(Failures).by_part):
        return
    failures[part] = type(error).__name__
    with ignoring(Exception):
        failures[part] = _summary(error)
        _log(f"{time.strftime('%Y-%m-%d %H:%M')} {part}: {failures[part]}")


@contextmanager
def contained(part: str) -> Iterator[None]:
    """Keep the block's errors from the program. `part` names, for the user, what is then off."""
    try:
        yield
    except ours(Exception) as error:
        swallow(error, part)


def logged_failures() -> list[str]:
    """The latest failures of all runs, oldest first."""
    with ignoring(OSError):
        return _log_path().read_text(encoding="utf-8", errors="replace").splitlines()
    return []


def _summary(error: Exception) -> str:
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    text = one_line(Secrets().hidden_in(f"{type(error).__name__}: {error}"))
    return f"{text} ({os.path.basename(frame.f_code.co_filename)}:{line})"


def _log_path() -> Path:
    return state_folder() / "errors.log"


def _log(line: str) -> None:
    state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    lines = [*logged_failures(), line][-_LONGEST_LOG:]
    _log_path().write_text("\n".join(lines) + "\n", encoding="utf-8")
