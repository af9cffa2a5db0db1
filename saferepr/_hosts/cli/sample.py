"""The small faulting program that the demo and the doctor run."""

from __future__ import annotations

import runpy
from dataclasses import replace
from pathlib import Path

import torch

from saferepr._base import _torch
from saferepr._base.errors import SafereprError
from saferepr._base.hooking.starting import start_feature
from saferepr._base.hooking.tracebacks import drop_own_frames
from saferepr._base.private_names import RECORDS
from saferepr._base.state import session
from saferepr._hosts.session import wiring
from saferepr._watch.batches import loaders
from saferepr._watch.device import allocator, devices

BAD_INDEX, BAD_RECORD = 1420, 37

_OLDEST_TO_SIMULATE = (2, 10)
_PROGRAM = """\
import torch
from torch import nn
from torch.utils.data import DataLoader


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1000, 8)
        self.head = nn.Linear(8, 4)

    def forward(self, captions):
        words = self.embed(captions)
        return self.head(words)


def train(device):
    torch.manual_seed(0)
    dataset = torch.randint(0, 1000, (256, 3))
    dataset[37, 2] = 1420  # an id from a larger vocabulary
    loader = DataLoader(dataset, batch_size=4, shuffle=True)
    model = Captioner().to(device)
    for step, batch in enumerate(loader):
        captions = batch.to(device)
        hidden = model(captions)
"""


def watched_device() -> tuple[torch.device, bool]:
    """A GPU if one can be watched, or else the simulated device; and whether it is simulated."""
    simulated = bool(wiring.obstacle_to_watching()) or not torch.cuda.is_available()
    if not simulated:
        allocator.start_following()
        torch.cuda.init()
        devices.start_watching()
        device = torch.device("cuda", 0)
    elif _torch.VERSION >= _OLDEST_TO_SIMULATE:
        from saferepr._hosts.cli.simulated import SimulatedDevice

        device = SimulatedDevice().name
    else:
        raise SafereprError(
            f"without a GPU this needs torch 2.10 or later, not {torch.__version__}"
        )
    # It is not installed, since the demo first shows what torch does alone.
    session.settings = replace(session.settings, mode=session.settings.mode or "watch")
    start_feature(RECORDS, loaders.start)
    wiring.start_recorder()
    return device, simulated


def run_until_it_faults(folder: Path, device: torch.device) -> RuntimeError:
    (script := folder / "train.py").write_text(_PROGRAM, encoding="utf-8")
    train = runpy.run_path(str(script))["train"]
    try:
        train(device)
    except RuntimeError as error:
        drop_own_frames(error)
        return error
    raise SafereprError("the sample program did not fault")
