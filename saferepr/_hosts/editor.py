"""What the editor plugins call, by evaluating `ask` in a debugger.

An editor may meet a copy of saferepr that is older or newer than its own, so requests and the keys
of their answers are only ever added.
"""

from __future__ import annotations

import base64
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from saferepr._diagnose.diagnosis import headline_of
from saferepr._errors import SafereprError
from saferepr._hosts import api, debugger, installation
from saferepr._places import PACKAGE
from saferepr._replay import result
from saferepr._state import session
from saferepr._text import one_line

_BUSY_SECONDS = 0.5  # the variables view waits behind `status`

_replays: list[result.Replay] = []
_pages: list[str] = []


def ask(request: str, *arguments: Any, page_size: int = 0) -> str:
    """The answer as `<pages>:<base64 of JSON>`, which no debugger quotes or escapes. Never raises.

    PyCharm cuts long values, so with a `page_size` the rest comes from `page`.
    """
    try:
        answer = _REQUESTS[request](*arguments)
    except Exception as error:
        known = isinstance(error, SafereprError)
        answer = {"failure": one_line(str(error) if known else f"saferepr failed: {error!r}", 500)}
    text = base64.b64encode(json.dumps(answer).encode()).decode()
    size = page_size or len(text)
    _pages[:] = [text[start : start + size] for start in range(0, len(text), size)]
    return f"{len(_pages)}:{_pages[0]}"


def page(number: int) -> str:
    return f"{number}:{_pages[number]}"


def _start(mode: str | None = None) -> dict[str, Any]:
    """Bring saferepr into a session that began without it. Harmless if it is there already."""
    if mode and not (session.settings.asked or session.is_forked):
        installation.install(mode, None, None, asked=False)
    debugger.start_in_running_debugger()
    return {"mode": session.settings.mode, "late": debugger.started_late}


def _status() -> dict[str, Any]:
    """`files` maps the program's paths to the editor's, which differ in a remote session."""
    diagnosis = api.diagnose(None, _BUSY_SECONDS) if session.settings.mode else None
    found = diagnosis.to_dict() if diagnosis else {}
    places = [*found.get("stack", ()), *map(found.get, ("user", "after", "before", "surfaced"))]
    return {
        "torch": "torch" in sys.modules,
        "files": {at["file"]: debugger.path_in_editor(at["file"]) for at in places if at},
        "diagnosis": found or None,
        "headline": diagnosis and headline_of(diagnosis),
        "report": diagnosis and str(diagnosis),
        "late": debugger.started_late,
    }


def _replay() -> dict[str, Any]:
    """The editor removes `folder` at the session's end, which may kill both processes at once."""
    _replays.append(api.replay(None, sys._getframe()))
    return {"replay": len(_replays) - 1, "folder": str(result.folder_of(_replays[-1]))}


def _progress(replay: int) -> dict[str, Any]:
    """`outcome` is `running` until the child has one.

    `stops` says whether there is a place to stop at, and `attached` whether the child stops there.
    """
    found = result.progress_of(_replays[replay])
    flags = {key: found.get(key, False) for key in ("stops", "attached")}
    return {**result.public_part(found), **flags, "text": result.text_of(found)}


def _cancel(replay: int) -> dict[str, Any]:
    result.cancel(_replays[replay])
    return {}


def _save() -> dict[str, Any]:
    """A fault file for a second session, and what replays it. The editor removes the file."""
    descriptor, path = tempfile.mkstemp(".fault", "saferepr-")
    os.close(descriptor)
    try:
        api.save(path, None, sys._getframe())
    except BaseException:
        Path(path).unlink()
        raise
    return {"file": path, "python": sys.executable, "program": os.path.join(PACKAGE, "__main__.py")}


_REQUESTS: dict[str, Callable[..., dict[str, Any]]] = {
    "start": _start,
    "status": _status,
    "replay": _replay,
    "progress": _progress,
    "cancel": _cancel,
    "save": _save,
}
