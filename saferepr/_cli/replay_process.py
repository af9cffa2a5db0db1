"""The replay's own process: searches, hands over the result, and stops for a debugger."""

from __future__ import annotations

import json
import os
import pdb
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn

from saferepr._debugger import debugger
from saferepr._debugger.pause import pause_with
from saferepr._faultfile.fault_file import FaultFile
from saferepr._patches import Patches
from saferepr._places import Owner, owner_of
from saferepr._replay.child import RESULT
from saferepr._replay.isolation.scratch import remove_folder
from saferepr._replay.result import Result, unsupported
from saferepr._state import session
from saferepr._text import say
from saferepr._untraced import untraced

if TYPE_CHECKING:
    from saferepr._replay.attempt import Attempt
    from saferepr._replay.search import Search


_patches = Patches()


class _ParentWatch(threading.Thread):
    pydev_do_not_trace = is_pydev_daemon_thread = True

    def __init__(self, folder: Path) -> None:
        super().__init__(daemon=True)
        self._parent, self._folder = os.getppid(), folder

    def run(self) -> None:
        while os.getppid() == self._parent:
            time.sleep(0.2)
        _leave(self._folder, 1)


def _leave(temporary: Path | None, status: int) -> NoReturn:
    """Abruptly: the replayed code may have left threads and exit hooks behind."""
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
        if into:
            delivery = result.delivery(stops=can_stop, attached=attached and can_stop)
            (folder / "partial").write_text(json.dumps(delivery))
            os.replace(folder / "partial", folder / RESULT)
        if as_json:
            print(json.dumps(result.to_dict(), indent=2), flush=True)
        elif attached or not into:
            print(result, flush=True)
        if search and attempt and can_stop and (attached or use_pdb):
            _stop(search, attempt, use_pdb)
    except KeyboardInterrupt:
        status = 130
    except BaseException:
        sys.__excepthook__(*sys.exc_info())
    file.close()
    _leave(None if into else folder, status)


def _search(file: FaultFile, folder: Path) -> tuple[Search | None, Result, Attempt | None]:
    try:
        from saferepr._replay.search import Search
    except ImportError as error:
        return None, unsupported(f"a replay needs torch: {error}"), None
    search = Search(file, str(folder))
    return search, *search.run()


def _stops(attempt: Attempt) -> bool:
    from saferepr._replay.verdict import error_of

    error = error_of(attempt)
    return _program_traceback(error) is not None if error else attempt.start["kind"] == "frame"


def _stop(search: Search, attempt: Attempt, use_pdb: bool) -> None:
    from saferepr._replay.verdict import error_of

    error = error_of(attempt)
    if error is None:
        pause = pause_with(pdb.Pdb().set_trace) if use_pdb else debugger.pause_caller()
        untraced(search.fresh, attempt.start, attempt.cut).run(pause)
        return
    if not use_pdb and debugger.has_breakpoints():
        # The search ran unseen. This time the user's breakpoints work on the way to the culprit.
        (again := untraced(search.fresh, attempt.start, attempt.cut)).run()
        error = error_of(again) or error
    if (traceback := _program_traceback(error)) is None:
        return
    if use_pdb:
        say("saferepr: stopped at the replay's error; every tensor is on the CPU")
        pdb.post_mortem(traceback)
    else:
        in_library = owner_of(traceback.tb_frame.f_code.co_filename) is not Owner.USER
        debugger.stop_after(error.with_traceback(traceback), traceback, show_libraries=in_library)


def _program_traceback(error: BaseException) -> TracebackType | None:
    """From the replayed frame down to the user's line, without saferepr's own frames."""
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append((entry, owner_of(entry.tb_frame.f_code.co_filename)))
        entry = entry.tb_next
    depths = [n for n, (_, owner) in enumerate(entries) if owner is Owner.USER]
    depths = depths or [n for n, (_, owner) in enumerate(entries) if owner is Owner.LIBRARY]
    rebuilt = None
    for entry, owner in reversed(entries[depths[0] : depths[-1] + 1] if depths else []):
        if owner is not Owner.SAFEREPR:
            rebuilt = TracebackType(rebuilt, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return rebuilt
