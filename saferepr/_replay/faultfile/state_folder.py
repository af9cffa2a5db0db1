"""Names and prunes the fault files that saferepr saves unasked."""

from __future__ import annotations

import os
import re
import sys
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from saferepr._base.interrupts import ignoring
from saferepr._base.storing.folders import state_folder

KEPT = 5

# The stamp is the date, the time and the process. No file without it is ever removed.
_AUTOMATIC = re.compile(r".+-\d{8}-\d{6}-p\d+(?:-rank(?P<rank>\d+)-of-(?P<job>\w+))?\.fault")
# These are the same for every rank of a job, on every node. A later job may have them too.
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")
# A rank may wait this long for a dead peer before it comes to report.
_SECONDS_BETWEEN_RANKS = 30 * 60


def rank() -> int | None:
    """This process's rank, in its process group or else as its launcher has set it."""
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized() and group.get_world_size() > 1:
        return int(group.get_rank())
    text = os.environ.get("RANK", "")
    return int(text) if text.isdecimal() and os.environ.get("WORLD_SIZE", "1") != "1" else None


def new_path() -> Path:
    state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    program = re.sub(r"\W+", "_", Path(sys.argv[0] if sys.argv else "").stem).strip("_")[:40]
    job = zlib.crc32(ascii([os.environ.get(name) for name in _JOB_VARIABLES]).encode())
    of_job = "" if rank() is None else f"-rank{rank()}-of-{job:08x}"
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-p{os.getpid()}"
    return state_folder() / f"{program or 'python'}-{stamp}{of_job}.fault"


@dataclass
class _Fault:
    job: str | None
    saved: float
    files_by_rank: dict[str | None, Path] = field(default_factory=dict)

    def lacks(self, job: str | None, rank: str | None, saved: float) -> bool:
        """Whether such a file belongs to this fault. A rank that comes again starts the next."""
        is_same_run = job is not None and job == self.job
        is_near = saved - self.saved < _SECONDS_BETWEEN_RANKS
        return is_same_run and is_near and rank not in self.files_by_rank


def prune() -> None:
    """Keep the files of the newest faults."""
    faults: list[_Fault] = []
    with ignoring(OSError):  # Another rank may be doing the same.
        for saved, path in sorted((p.lstat().st_mtime, p) for p in state_folder().iterdir()):
            if not ((name := _AUTOMATIC.fullmatch(path.name)) and path.is_file()):
                continue
            fault = next((f for f in reversed(faults) if f.job == name["job"]), None)
            if not (fault and fault.lacks(name["job"], name["rank"], saved)):
                faults.append(fault := _Fault(name["job"], saved))
            fault.files_by_rank[name["rank"]], fault.saved = path, saved
        for fault in sorted(faults, key=lambda fault: fault.saved)[:-KEPT]:
            for path in fault.files_by_rank.values():
                path.unlink(missing_ok=True)
