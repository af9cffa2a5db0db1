"""The public functions, behind the package's light front."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from saferepr._contain import contained
from saferepr._diagnose import target as targets
from saferepr._errors import SafereprError
from saferepr._hosts import debugger
from saferepr._interrupts import ours
from saferepr._replay.result import Replay
from saferepr._saferepr_untraced import untraced
from saferepr._state import session
from saferepr._text import one_line

if TYPE_CHECKING:
    from saferepr._diagnose.diagnosis import Diagnosis


def describe(obj: object) -> str:
    with contained("the safe display"):
        if "torch" in sys.modules:
            from saferepr._render.describe import describe as describe_with_tensors

            return untraced(describe_with_tensors, obj)
    try:
        return one_line(repr(obj), 2000)
    except ours(Exception, SystemExit) as error:
        return f"<{type(obj).__name__} whose repr raised {type(error).__name__}>"


def source(tensor: Any) -> str:
    if "torch" not in sys.modules or not isinstance(tensor, sys.modules["torch"].Tensor):
        raise SafereprError(f"source() takes a tensor, not {type(tensor).__name__}")
    from saferepr._record.sources import source_of
    from saferepr._record.views import plain_torch

    with plain_torch():
        return source_of(tensor)


def recover(obj: Any, strict: bool) -> Any:
    _need_torch("recover")
    from saferepr._device import devices
    from saferepr._replay import recover

    devices.retry_rescue()
    return recover.recover(obj, strict)


def diagnose(error: object, wait: float = 2.0) -> Diagnosis | None:
    if not (error is None or isinstance(error, BaseException)):
        raise SafereprError(f"diagnose() takes an exception, not {type(error).__name__}")
    if "torch" not in sys.modules:
        return None
    from saferepr._diagnose import finder

    error = error or debugger.stopped_on() or targets.recent_error()
    return untraced(finder.diagnose, error, wait)


def save(path: object, target: object, caller: FrameType) -> Path:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise SafereprError(f"save() takes the path of a file, not {one_line(repr(path))}")
    return _save(Path(os.fsdecode(path)).expanduser(), _resolve(target, caller))


def replay(target: object, caller: FrameType) -> Replay:
    resolved, folder = _resolve(target, caller), Path(tempfile.mkdtemp(prefix="saferepr-"))
    try:
        started = Replay(_save(folder / "replay.fault", resolved), folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return started if debugger.is_attached() else started.wait()


def _need_torch(function: str) -> None:
    if "torch" not in sys.modules:
        raise SafereprError(
            f"{function} is for programs that use torch, and this one has not imported it"
        )


def _resolve(target: object, caller: FrameType) -> targets.Target:
    if (target is None or isinstance(target, FrameType)) and (
        selected := debugger.selected_frame()
    ):
        return targets.of_frame(target or selected, debugger.stopped_on())
    return targets.resolve(target, caller)


def _save(path: Path, target: targets.Target) -> Path:
    _need_torch("a fault file")
    from saferepr._device import devices
    from saferepr._diagnose import finder
    from saferepr._replay.saving import write_fault_file

    devices.retry_rescue()
    diagnosis = untraced(finder.diagnose, target.error)
    return untraced(write_fault_file, path, target, diagnosis, session.settings.budget)
