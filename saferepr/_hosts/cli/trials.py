"""The doctor's checks that each need a process of their own, and run as a user's program does."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch

_SECONDS = 180
_TRAINING = """\
import torch

model = torch.nn.Embedding(4, 2).cuda()
torch.save(model.weight.detach().cpu() - 1, "expected.pt")
optimizer = torch.optim.SGD(model.parameters(), lr=1)
batches = torch.tensor([[0, 1, 2, 3], [0, 1, 2, 9]]).cuda()
for ids in batches:
    optimizer.zero_grad()
    model(ids).sum().backward()
    optimizer.step()
torch.cuda.synchronize()
"""
_COMPILED = """\
import torch

look_up = torch.compile(lambda table, ids: table[ids + 1])
table = torch.ones(4).cuda()
look_up(table, torch.tensor([0, 1]).cuda()).tolist()
print("it compiles", flush=True)
look_up(table, torch.tensor([0, 8]).cuda()).tolist()
"""


@contextmanager
def _run(program: str, *options: str) -> Iterator[tuple[Path, str, str]]:
    """Run `program`, and give its folder, its output and its errors."""
    with tempfile.TemporaryDirectory(prefix="saferepr-") as folder:
        Path(folder, "train.py").write_text(program, encoding="utf-8")
        command = ["-m", "saferepr", "run", "--save", "run.fault", *options]
        try:
            done = subprocess.run(
                [sys.executable, *command, "train.py"],
                cwd=folder,
                env={**os.environ, "SAFEREPR": "", "TORCHINDUCTOR_COMPILE_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_SECONDS,
            )
            output, errors = done.stdout, done.stderr or f"it ended with status {done.returncode}"
        except subprocess.TimeoutExpired:
            output, errors = "", f"no answer in {_SECONDS} seconds"
        yield Path(folder), output, errors


def _outcome(errors: str) -> str:
    """saferepr's part of a program's errors, or else their last line."""
    _, found, report = errors.partition("saferepr: ")
    return report if found else errors.strip().rpartition("\n")[2]


def check_checkpoint() -> tuple[bool | None, str]:
    with _run(_TRAINING, "--checkpoint", "crash.pt") as (folder, _, errors):
        if not (folder / "crash.pt").exists():
            return False, _outcome(errors)
        saved = torch.load(folder / "crash.pt", weights_only=True)["modules"].get("model", {})
        weight, expected = saved.get("weight"), torch.load(folder / "expected.pt")
        if weight is not None and weight.equal(expected):
            return True, "it held the weights of the last good step"
        return False, "it lacked the weights of the last good step"


def check_compiled() -> tuple[bool | None, str]:
    if not find_spec("triton"):
        return None, "torch.compile needs Triton, which is not installed"
    with _run(_COMPILED, "--mode", "watch") as (_, output, errors):
        if "it compiles" not in output:
            return None, f"torch.compile did not work here: {_outcome(errors)}"
        if "saferepr: index 9 is out of range" in errors:
            if "it ran in compiled code" not in errors:
                return None, "torch.compile is switched off here"
            return True, "the bad index in a compiled graph was named"
        return False, _outcome(errors)
