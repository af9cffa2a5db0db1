"""`saferepr replay`."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

from saferepr._base.colour import print_report
from saferepr._base.errors import SafereprError
from saferepr._hosts import debugger
from saferepr._hosts.cli import replay_process
from saferepr._replay.faultfile.fault_file import FaultFile
from saferepr._replay.run.child import Replay, ReplayProcess


def replay(path: str, as_json: bool, use_pdb: bool, into: Path | None) -> int:
    """`into` is the folder of a parent or an editor that waits for the result."""
    if as_json and use_pdb:
        raise SafereprError("--json and --pdb cannot be combined: both need standard output")
    file = FaultFile(path)
    if into != file.path.parent:  # Otherwise a parent has only just written it.
        file.verify()
    if into or use_pdb or debugger.is_attached():
        replay_process.run(file, into, use_pdb, as_json)
    done = Replay(ReplayProcess(file.path, Path(tempfile.mkdtemp(prefix="saferepr-")))).wait()
    if as_json:
        print(json.dumps(done.to_dict(), indent=2), flush=True)
    else:
        print_report(done)
    return int(done.to_dict()["outcome"] != "reproduced")
