"""The doctor's checks, which cause a real fault."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch

import saferepr
from saferepr._base import _torch
from saferepr._base import private_names as names
from saferepr._base.platform import may_export_memory
from saferepr._hosts import debugger
from saferepr._hosts.cli import sample, trials
from saferepr._hosts.session import wiring
from saferepr._watch.device import driver
from saferepr._watch.device.rescue import exports
from saferepr._watch.recorder import active

# It takes a check's name, whether that passed (None if it was not tested), and the details.
Answer = Callable[[str, bool | None, str], None]

_TRIALS = {"checkpoint": trials.check_checkpoint, "compiled": trials.check_compiled}


def run_checks(answer: Answer) -> None:
    answer("torch", True, f"it imports, built for CUDA {torch.version.cuda or '(none)'}")
    answer("internals", *_check_private_names())
    obstacle = wiring.obstacle_to_watching() or (
        None if torch.cuda.is_available() else "need a GPU"
    )
    for check in ("marks", "rescue", *_TRIALS) if obstacle else ():
        answer(check, None, f"watch and guard {obstacle}; only the safe display works here")
    if not obstacle:
        active.build_native(in_background=False)
        reason = active.choose()
        fallback = f"Python; the faster, native one is off, since {reason}"
        answer("recorder", True, fallback if reason else "native")
    device, simulated = sample.watched_device()
    if simulated:
        answer("device", True, "none; a simulated one tests the replay")
    else:
        answer(
            "device", True, f"{torch.cuda.get_device_name()}, driver for CUDA {driver.version()}"
        )
    expected = torch.arange(1 << 16)
    uploaded = expected.to(device)
    if not (simulated or may_export_memory()):
        off = "it is off on Windows and WSL, where guard keeps tensors readable"
        answer("rescue", None, f"{off}; {_try_exporting(uploaded, expected)}")
    marks = rescue = True, ""
    with tempfile.TemporaryDirectory(prefix="saferepr-") as folder:
        error = sample.run_until_it_faults(Path(folder), device)
        if not simulated:
            answer("marks", *(marks := _check_marks(error)))
            if may_export_memory():
                answer("rescue", *(rescue := _check_rescue(uploaded, expected)))
        answer("records", *_check_records(error))
        answer("replay", *_check_replay(error))
    for check, trial in _TRIALS.items() if not simulated else ():
        answer(check, *(trial() if marks[0] and rescue[0] else (None, "an earlier check failed")))


def _check_private_names() -> tuple[bool | None, str]:
    if _torch.VERSION < (2, 9) or not torch.version.cuda:
        features = [names.READING, names.PRINTING]
    else:
        features = [*names.OF_TORCH, *[names.TRITON] * bool(find_spec("triton"))]
    if find_spec("debugpy"):
        importlib.import_module("debugpy._vendored.force_pydevd")
    if has_pydevd := bool(find_spec("_pydevd_bundle")):
        features += [*names.OF_PYDEVD, *[names.TABLE_VIEW] * debugger.is_pycharms()]
    if losses := [f"{f.title} needs {name}" for f in features if (name := f.missing())]:
        return False, "; ".join(losses)
    whose = "torch and the installed debugger have" if has_pydevd else "torch has"
    return True, f"{whose} the private names that saferepr uses"


def _check_records(error: RuntimeError) -> tuple[bool, str]:
    diagnosis = saferepr.diagnose(error)
    if diagnosis and diagnosis.to_dict()["records"] == [sample.BAD_RECORD]:
        return True, "the bad value was traced to its record"
    return False, str(diagnosis)


def _try_exporting(uploaded: torch.Tensor, expected: torch.Tensor) -> str:
    """Find out what an export does, which is safe since no memory in this process matters."""
    if status := exports.export(0, uploaded.data_ptr()).status:
        return f"a trial export was refused: {driver.error_text(status)}"
    return f"a trial export {'kept' if uploaded.cpu().equal(expected) else 'erased'} the memory"


def _check_marks(error: RuntimeError) -> tuple[bool, str]:
    diagnosis = saferepr.diagnose(error)
    if diagnosis and diagnosis.to_dict()["value"] == sample.BAD_INDEX:
        return True, "they named the culprit of a real fault"
    return False, str(diagnosis)


def _check_rescue(uploaded: torch.Tensor, expected: torch.Tensor) -> tuple[bool, str]:
    copy = saferepr.recover(uploaded, strict=False)
    if copy is not None and copy.equal(expected) and saferepr.source(uploaded) == "rescued":
        return True, "dead memory read back intact"
    return False, saferepr.describe(uploaded)


def _check_replay(error: RuntimeError) -> tuple[bool, str]:
    replay = saferepr.replay(error).wait()
    if replay.to_dict()["outcome"] == "reproduced":
        return True, "the fault was reproduced on the CPU"
    return False, str(replay)
