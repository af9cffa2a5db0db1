"""The doctor's checks, which cause a real fault."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import saferepr
from saferepr._base.platform import may_export_memory
from saferepr._hosts.cli import sample
from saferepr._hosts.session import wiring
from saferepr._watch.device import driver, exports
from saferepr._watch.recorder import active

# It takes a check's name, whether that passed (None if it was not tested), and the details.
Answer = Callable[[str, bool | None, str], None]


def run_checks(answer: Answer) -> None:
    answer("torch", True, f"it imports, built for CUDA {torch.version.cuda or '(none)'}")
    obstacle = wiring.obstacle_to_watching() or (
        None if torch.cuda.is_available() else "need a GPU"
    )
    for check in ("marks", "rescue") if obstacle else ():
        answer(check, None, f"watch and guard {obstacle}; only the safe display works here")
    if not obstacle:
        active.build_native(in_background=False)
        reason = active.choose()
        answer("recorder", True, f"Python, the slower one, since {reason}" if reason else "native")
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
    with tempfile.TemporaryDirectory(prefix="saferepr-") as folder:
        error = sample.run_until_it_faults(Path(folder), device)
        if not simulated:
            answer("marks", *_check_marks(error))
            if may_export_memory():
                answer("rescue", *_check_rescue(uploaded, expected))
        answer("replay", *_check_replay(error))


def _try_exporting(uploaded: torch.Tensor, expected: torch.Tensor) -> str:
    """No memory in this process matters, so it can find out what an export does."""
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
