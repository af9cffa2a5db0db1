"""The replay's own process: searches, hands over the result, and stops for a debugger."""

from __future__ import annotations

import functools
import json
import os
import pdb
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from saferepr._base.colour import print_report
from saferepr._base.hooking.patches import Patches
from saferepr._base.hooking.untraced import untraced
from saferepr._base.state import session
from saferepr._base.storing.atomic import written_atomically
from saferepr._base.text import say
from saferepr._hosts import debugger
from saferepr._replay.faultfile.fault_file import FaultFile
from saferepr._replay.run.child import RESULT
from saferepr._replay.run.isolation.scratch import remove_folder
from saferepr._replay.run.parent import Parent
from saferepr._replay.run.result import (
    Delivered,
    Delivery,
    Result,
    as_sentence,
    delivered,
    unsupported,
)

if TYPE_CHECKING:
    from saferepr._replay.run.attempt import Attempt
    from saferepr._replay.run.search import Search


_patches = Patches()


class _ParentWatch(threading.Thread):
    pydev_do_not_trace = is_pydev_daemon_thread = True

    def __init__(self, folder: Path) -> None:
        super().__init__(daemon=True)
        self._parent, self._folder = Parent(), folder

    def run(self) -> None:
        self._parent.wait_for_end()
        _leave(self._folder, 1)


def _leave(temporary: Path | None, status: int) -> NoReturn:
    """Exits abruptly, since the replayed code may have left threads and exit hooks behind."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
        if temporary:
            remove_folder(os.path.realpath(temporary))
    finally:
        os._exit(status)


def run(file: FaultFile, into: Path | None, use_pdb: bool, as_json: bool) -> NoReturn:
    """`into` is the folder of a parent or an editor that waits for the result."""
    folder = (into or Path(tempfile.mkdtemp(prefix="saferepr-"))).resolve()
    into = into and folder
    status, stdout = 1, sys.stdout
    try:
        if into:
            _ParentWatch(into).start()
        if attached := debugger.is_attached():
            debugger.start_in_running_debugger()
        # The program's own stops were for the first run.
        for owner, name in ((sys, "breakpointhook"), (pdb, "set_trace")):
            _patches.set(owner, name, lambda *args, **kwargs: None)
        # An empty value would not do: on Windows, setting one removes the variable.
        os.environ |= {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1", "SAFEREPR": "off"}
        session.has_debugger = attached
        sys.stdout = sys.stderr
        search, result, attempt = untraced(_search, file, folder)
        sys.stdout = stdout
        status = int(result.outcome != "reproduced")
        can_stop = bool(attempt and attempt.loaded and _stops(attempt))
        _deliver(result.delivery(stops=can_stop, attached=attached and can_stop), into)
        if as_json:
            print(json.dumps(result.to_dict(), indent=2), flush=True)
        elif attached or not into:
            print_report(result)
        if search and attempt and can_stop and (attached or use_pdb):
            _stop(search, attempt, use_pdb, functools.partial(_tell_of_ending, into))
    except KeyboardInterrupt:
        status = 130
    except BaseException:
        sys.__excepthook__(*sys.exc_info())
    file.close()
    untraced(debugger.disconnect)
    _leave(None if into else folder, status)


def _deliver(delivery: Delivery, into: Path | None) -> None:
    session.part(Delivered).latest = delivery
    if into:
        with written_atomically(into / RESULT) as draft:
            draft.file.write(json.dumps(delivery).encode())


def _tell_of_ending(into: Path | None, ending: str) -> None:
    way_out = ". Continue or Stop leaves it" if session.has_debugger else ""
    untraced(say, f"saferepr: {ending}{way_out}")
    if delivery := delivered():
        untraced(_deliver, {**delivery, "ending": as_sentence(ending)}, into)


def _search(file: FaultFile, folder: Path) -> tuple[Search | None, Result, Attempt | None]:
    try:
        from saferepr._replay.run.search import Search
    except ImportError as error:
        return None, unsupported(f"a replay needs torch: {error}"), None
    search = Search(file, str(folder))
    return search, *search.run()


def _stops(attempt: Attempt) -> bool:
    from saferepr._replay.run.verdict import stack_of

    return bool(stack_of(attempt)) or attempt.start["kind"] == "frame"


def _stop(
    search: Search, attempt: Attempt, use_pdb: bool, on_ending: Callable[[str], None]
) -> None:
    from saferepr._hosts.session import pdb_hook
    from saferepr._replay.run.live import LiveReplay
    from saferepr._replay.run.pdb_stops import PdbStops

    if use_pdb:
        pdb_hook.start()
        say("saferepr: every tensor is on the CPU; `s` steps into this line, and `n` runs it")
        LiveReplay(search, attempt, PdbStops(), on_ending).run()
    else:
        from saferepr._hosts.debugger.stops import DebuggerStops

        LiveReplay(search, attempt, DebuggerStops(), on_ending).run()
