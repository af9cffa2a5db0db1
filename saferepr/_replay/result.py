"""A replay as its parent sees it: a child process, and then its result. Needs no torch."""

from __future__ import annotations

import atexit
import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from saferepr._diagnose.diagnosis import Row, row_lines
from saferepr._errors import SafereprError
from saferepr._interrupts import ours
from saferepr._places import PACKAGE
from saferepr._text import listed, one_line, printable

RESULT = "result.json"

_KEYS = ("outcome", "start", "error", "inputs", "nan_origin", "stand_ins", "notes")
_POLL_SECONDS = 0.05
_STDERR = 2


def _bare(outcome: str, *notes: str) -> dict[str, Any]:
    empty: dict[str, Any] = {**dict.fromkeys(_KEYS), "inputs": {}, "stand_ins": []}
    return {**empty, "outcome": outcome, "notes": list(notes)}


def unsupported(*reasons: str) -> dict[str, Any]:
    return _bare("unsupported", *reasons)


def public_part(result: dict[str, Any]) -> dict[str, Any]:
    return {key: copy.deepcopy(result[key]) for key in _KEYS}


def text_of(result: dict[str, Any]) -> str:
    origin, error = result["nan_origin"], result["error"]
    headline = f"saferepr replay: {result['outcome']}"
    excerpt = list(result.get("excerpt", ()))
    if error:
        excerpt.append(one_line(f"{error['type']}: {error['message']}", 600))
    rows: list[Row] = []
    if origin and origin["location"]:
        rows.append(("origin", f"NaN or infinity first made at {result['nan_place']}"))
        rows += [("", f"  {result['nan_text']}")] if result["nan_text"] else []
    elif origin:
        rows.append(("origin", f"{origin['input']} already held NaN or infinity"))
    by_source: dict[str, list[str]] = {}
    for path, source in result["inputs"].items():
        if path not in result["stand_ins"]:
            by_source.setdefault(source, []).append(path)
    rows += [("inputs", f"{source}: {listed(paths, 4)}") for source, paths in by_source.items()]
    rows += [("note", note) for note in result["notes"]]
    blocks = [
        [f"{headline}, from {result['from']}" if "from" in result else headline],
        [f"  {line}" for line in excerpt],
        row_lines(rows),
    ]
    return printable("\n\n".join("\n".join(block) for block in blocks if block))


class Replay:
    """A replay on the CPU, in a child process. `str()` says what happened."""

    def __init__(self, fault_file: Path, folder: Path) -> None:
        """Takes over `folder`, a temporary one, for the child's scratch files and its result."""
        self._folder, self._owner = folder, os.getpid()
        self._result: dict[str, Any] | None = None
        main = os.path.join(PACKAGE, "__main__.py")  # by path: an editor's copy is not installed
        self._process = subprocess.Popen(
            [sys.executable, main, "replay", str(fault_file.absolute()), "--into", str(folder)],
            env={"PYDEVD_DISABLE_FILE_VALIDATION": "1", **os.environ},  # or debugpy warns again
            stdin=subprocess.DEVNULL,
            stdout=_STDERR,  # what the replayed code prints is not the result
        )
        atexit.register(self._close)

    def wait(self, timeout: float | None = None) -> Replay:
        """Wait for the outcome. An interrupt ends the replay, and so do `timeout` seconds."""
        waited = 0.0
        try:
            while self._poll() is None:
                if timeout is not None and waited >= timeout:
                    raise SafereprError(f"the replay was ended after {timeout} seconds")
                try:
                    self._process.wait(_POLL_SECONDS)
                except subprocess.TimeoutExpired:
                    waited += _POLL_SECONDS
        except BaseException:
            self._result = unsupported("the replay was interrupted")
            self._close()
            raise
        return self

    def to_dict(self) -> dict[str, Any]:
        return public_part(self._current())

    def __str__(self) -> str:
        return text_of(self._current())

    def __repr__(self) -> str:
        return f"<Replay: {self._current()['outcome']}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _current(self) -> dict[str, Any]:
        return self._poll() or _bare("running")

    def _poll(self) -> dict[str, Any] | None:
        status = self._process.poll()
        if self._result is None:
            try:
                self._result = json.loads((self._folder / RESULT).read_bytes())
            except ours(OSError):
                if status is not None:
                    self._result = unsupported(f"the replay's process ended with status {status}")
        # Under a debugger the child stays, stopped at the culprit.
        if self._result and (status is not None or not self._result.get("attached")):
            self._close()
        return self._result

    def _close(self) -> None:
        if os.getpid() == self._owner:
            atexit.unregister(self._close)
            self._process.kill()
            self._process.wait()
            shutil.rmtree(self._folder, ignore_errors=True)


def progress_of(replay: Replay) -> dict[str, Any]:
    """The whole result so far, with `attached` once the child knows whether it has a debugger."""
    return replay._current()


def folder_of(replay: Replay) -> Path:
    return replay._folder


def cancel(replay: Replay) -> None:
    replay._result = replay._poll() or unsupported("the replay was cancelled")
    replay._close()
