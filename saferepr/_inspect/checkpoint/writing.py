"""Writes a checkpoint: atomically, and never over another file."""

from __future__ import annotations

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from saferepr._base.errors import SafereprError
from saferepr._base.interrupts import ours
from saferepr._base.storing.atomic import written_atomically
from saferepr._base.text import one_line
from saferepr._base.views import plain_torch
from saferepr._inspect.checkpoint.archive import Archive
from saferepr._inspect.checkpoint.caveats import caveats_of
from saferepr._inspect.checkpoint.contents import Contents, views_in
from saferepr._inspect.checkpoint.holdings import Holdings, find_holdings
from saferepr._inspect.cpu_copies.on_cpu import on_cpu
from saferepr._inspect.diagnosis.diagnosis import Diagnosis, facts_of
from saferepr._inspect.diagnosis.target import Target
from saferepr._watch.device import devices
from saferepr._watch.optimizers.unrun import Unrun, scheduler_as_it_was

FORMAT = 1

States = dict[str, dict[str, Any]]  # State dicts, by their kind and then their name.


@dataclass(frozen=True)
class Written:
    path: Path
    names: dict[str, list[str]]  # The names of what was saved, by its kind.
    notes: list[str]


def write_checkpoint(
    path: Path, target: Target, diagnosis: Diagnosis, show: Callable[[int, int], None]
) -> Written:
    """Saves what the program holds. `show` gets the bytes that are done, and their total."""
    devices.retry_rescue()
    devices.dead(wait=2.0)  # After the guard has raised, the last steps' marks may be on their way.
    holdings = find_holdings(target, diagnosis)
    states, notes = _states_of(holdings)
    if not any(states.values()):
        raise SafereprError(notes[0] if notes else "the program holds no module or optimizer")
    notes += caveats_of(holdings, diagnosis)
    with written_atomically(path, overwrite=False) as draft, plain_torch():
        total, done = sum(view.span for view in set(views_in(states))), 0

        def advance(size: int) -> None:
            nonlocal done
            show(done := done + size, total)

        with zipfile.ZipFile(draft.file, "w") as members:
            contents = Contents(archive := Archive(draft.file, members), advance)
            saved = {
                kind: {name: contents.plain(state, name) for name, state in named.items()}
                for kind, named in states.items()
            }
            if contents.unreadable and not contents.has_device_tensors:
                raise SafereprError(contents.unreadable)
            notes += contents.notes
            counters = facts_of(diagnosis).counters or {}
            archive.finish({"format": FORMAT, **saved, "counters": counters, "notes": notes})
    return Written(draft.path, {kind: list(named) for kind, named in states.items()}, notes)


def _states_of(holdings: Holdings) -> tuple[States, list[str]]:
    notes = []

    def states(named: dict[str, Any], state_of: Callable[[Any], object]) -> dict[str, Any]:
        found = {}
        for name, holder in named.items():
            try:
                found[name] = state_of(holder)
            except ours(Exception) as error:  # Its own hooks may need the device.
                notes.append(f"{name} is left out: its state_dict raised {one_line(repr(error))}")
        return found

    found = {
        "modules": states(holdings.modules, lambda module: module.state_dict()),
        "optimizers": states(holdings.optimizers, lambda each: Unrun.of(each).state_dict()),
        "schedulers": states(holdings.schedulers, lambda s: scheduler_as_it_was(s).state_dict()),
    }
    if holdings.scalers:
        with on_cpu(notes.append):  # A scaler reads its numbers from the device.
            found["scalers"] = states(holdings.scalers, lambda scaler: scaler.state_dict())
    return found, notes
