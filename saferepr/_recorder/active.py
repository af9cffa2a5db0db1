"""The recorder of this session."""

from __future__ import annotations

from saferepr._recorder.interface import Recorder
from saferepr._recorder.wrappers import PythonRecorder
from saferepr._state import session


def recorder() -> Recorder:
    return session.part(PythonRecorder)
