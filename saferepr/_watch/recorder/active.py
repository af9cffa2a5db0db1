"""The recorder of this session: the native one where it has been built, and else Python's."""

from __future__ import annotations

import os

from saferepr._base.contain import contained
from saferepr._base.interrupts import ignoring, ours
from saferepr._base.state import session
from saferepr._base.text import one_line, say
from saferepr._watch.recorder.interface import Recorder
from saferepr._watch.recorder.native.build import Build, UnavailableError
from saferepr._watch.recorder.native.recorder import NativeRecorder
from saferepr._watch.recorder.wrappers import PythonRecorder

_VARIABLE = "SAFEREPR_RECORDER"


class _Choice:
    def __init__(self) -> None:
        self.recorder: Recorder = session.part(PythonRecorder)
        self.is_made = self.has_asked_for_build = False
        self.why_not_native: str | None = "it failed in saferepr itself"


def _wanted() -> str:
    return os.environ.get(_VARIABLE, "").strip().lower()


def recorder() -> Recorder:
    return session.part(_Choice).recorder


def choose() -> str | None:
    """Choose the recorder, once, and give the reason if it is not the native one."""
    choice = session.part(_Choice)
    if not choice.is_made:
        choice.is_made = True
        with contained("the native recorder"):
            choice.why_not_native = _try_native(choice)
        if _wanted() not in ("", "python", "native"):
            say(
                f"saferepr: {_VARIABLE} is {one_line(repr(_wanted()))}; it must be python or native"
            )
        elif _wanted() == "native" and choice.why_not_native:
            say(f"saferepr: recording in Python, not natively, since {choice.why_not_native}")
    return choice.why_not_native


def _try_native(choice: _Choice) -> str | None:
    if _wanted() == "python":
        return f"{_VARIABLE} is python"
    try:
        choice.recorder = NativeRecorder(Build().load())
    except ours(UnavailableError, OSError) as error:
        return str(error)
    return None


def build_native(in_background: bool) -> None:
    """Build the native recorder, unless that is done. `choose` tells what came of it."""
    choice = session.part(_Choice)
    if _wanted() != "python" and not choice.has_asked_for_build:
        choice.has_asked_for_build = True
        with contained("the native recorder"), ignoring(UnavailableError, OSError):
            Build().run(in_background)
