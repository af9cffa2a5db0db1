"""Names and prunes the fault files that saferepr saves unasked."""

from __future__ import annotations

import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import platformdirs

KEPT = 5

# The stamp is the date, the time and the process. No file without it is ever removed.
_AUTOMATIC = re.compile(r".+-(\d{8}-\d{6})-p\d+(?:-rank\d+-of-(\w+))?\.fault")


def folder() -> Path:
    chosen = os.environ.get("SAFEREPR_DIR")
    return (
        Path(chosen).expanduser().absolute() if chosen else platformdirs.user_state_path("saferepr")
    )


def rank() -> int | None:
    """This process's rank, under torchrun or a launcher like it."""
    text = os.environ.get("RANK", "")
    return int(text) if text.isdecimal() and os.environ.get("WORLD_SIZE", "1") != "1" else None


def new_path() -> Path:
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    program = re.sub(r"\W+", "_", Path(sys.argv[0] if sys.argv else "").stem).strip("_")[:40]
    # The ranks of one launcher are one fault.
    job = "" if rank() is None else f"-rank{rank()}-of-{os.getppid()}"
    return (
        folder()
        / f"{program or 'python'}-{time.strftime('%Y%m%d-%H%M%S')}-p{os.getpid()}{job}.fault"
    )


def prune() -> None:
    """Keep the files of the newest faults."""
    faults: dict[str, list[Path]] = {}
    with suppress(OSError):  # another rank may be doing the same
        for path in sorted(folder().iterdir(), key=lambda path: path.lstat().st_mtime):
            if (match := _AUTOMATIC.fullmatch(path.name)) and path.is_file():
                fault = match[2] or path.name
                faults[fault] = [*faults.pop(fault, []), path]
        for paths in list(faults.values())[:-KEPT]:
            for path in paths:
                path.unlink(missing_ok=True)
