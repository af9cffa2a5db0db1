"""Writes a fault file: atomically, and readable by its owner alone."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import saferepr
from saferepr import _places
from saferepr._diagnose import variables
from saferepr._diagnose.diagnosis import Diagnosis, culprit_of, headline_of
from saferepr._diagnose.source_code import source_of
from saferepr._diagnose.target import Target
from saferepr._errors import SafereprError
from saferepr._record.views import plain_torch
from saferepr._render.describe import describe
from saferepr._replay import environment
from saferepr._replay.fault_file import FORMAT, MANIFEST, OPTIONS, region_name
from saferepr._replay.starts import plan_starts
from saferepr._replay.tensor_table import Entry, Region, TensorTable
from saferepr._text import size_text

_MOST_FRAMES, _MOST_VARIABLES = 50, 200
_LONGEST_SOURCE = 1 << 20
_QUIET_SECONDS = 1.0


def write_fault_file(path: Path, target: Target, diagnosis: Diagnosis | None, budget: int) -> Path:
    temporary = None
    try:
        if path.exists() and not path.is_file():
            raise SafereprError(f"{path} cannot be written: it is not a regular file")
        real = Path(os.path.realpath(path))
        descriptor, temporary = tempfile.mkstemp(".partial", ".saferepr-", real.parent)
        with os.fdopen(descriptor, "wb") as file, zipfile.ZipFile(file, "w") as archive:
            _write(archive, target, diagnosis, budget)
        os.replace(temporary, real)
    except OSError as error:
        raise SafereprError(f"{path} cannot be written: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            os.remove(temporary or "")
    return path


def _write(
    archive: zipfile.ZipFile, target: Target, diagnosis: Diagnosis | None, budget: int
) -> None:
    frames = [
        *variables.at_culprit(diagnosis)[-_MOST_FRAMES:],
        *variables.at_target(target)[-_MOST_FRAMES:],
    ]
    with plain_torch(keep_grad_mode=True):
        plan = plan_starts(target, culprit := culprit_of(diagnosis))
    for name, pickled in {**plan.pickles, OPTIONS: environment.capture_options()}.items():
        archive.writestr(name, pickled)
    with plain_torch():
        _write_tensors(archive, plan.table, budget)
    files = {frame.location.file for frame in frames if frame.location.is_users}
    files |= {start["location"]["file"] for start in plan.starts}
    manifest = {
        "format": FORMAT,
        "saferepr": saferepr.__version__,
        "torch": str(torch.__version__),
        "default_dtype": str(torch.get_default_dtype()),
        "diagnosis": diagnosis and diagnosis.to_dict(),
        "headline": diagnosis and headline_of(diagnosis),
        "report": diagnosis and str(diagnosis),
        "in_graph": bool(culprit and culprit.in_graph),
        "frames": [_frame(frame) for frame in frames],
        "sources": {f: text for f in sorted(files) if len(text := source_of(f)) <= _LONGEST_SOURCE},
        "cells": {file: cell for file in sorted(files) if (cell := _places.cell_name(file))},
        "environment": environment.capture(),
        "starts": plan.starts,
        "skipped": plan.skipped,
        "budget": budget,
        "tensors": [_tensor(entry) for entry in plan.table.entries],
    }
    archive.writestr(MANIFEST, json.dumps(manifest, allow_nan=False))


def _frame(frame: variables.Variables) -> dict[str, Any]:
    shown = list(frame.values.items())[:_MOST_VARIABLES]
    return {
        "location": frame.location.to_dict(),
        "when": frame.when,
        "text": frame.location.text.strip()[:500],
        "variables": {name: describe(value) for name, value in shown},
    }


def _tensor(entry: Entry) -> dict[str, Any]:
    tensor = entry.tensor
    return {
        "dtype": str(entry.view.dtype),
        "shape": entry.view.shape,
        "strides": entry.strides,
        "source": entry.access.source,
        "region": entry.region,
        "offset": entry.offset,
        "requires_grad": entry.view.requires_grad,
        "leaf": tensor is not None and tensor.is_leaf,
        "buffer": entry.is_buffer,
        "conj": tensor is not None and tensor.is_conj(),
        "neg": tensor is not None and tensor.is_neg(),
    }


def _within(budget: int, regions: list[Region]) -> list[Region]:
    """The culprit's checked operands first, then the smallest: the largest become stand-ins."""
    kept = []
    for region in sorted(regions, key=lambda r: (min(entry.rank for entry in r.entries), r.size)):
        if region.size <= budget:
            budget -= region.size
            kept.append(region)
    return kept


def _write_tensors(archive: zipfile.ZipFile, table: TensorTable, budget: int) -> None:
    regions = _within(budget, table.regions())
    total, done = sum(region.size for region in regions), 0
    quiet_until, showing = time.monotonic() + _QUIET_SECONDS, False
    try:
        for index, region in enumerate(regions):
            slow = time.monotonic() > quiet_until or total > 1 << 30
            if showing := slow and bool(sys.stderr and sys.stderr.isatty()):
                progress = (
                    f"\rsaferepr: saving tensors, {size_text(done)} of {size_text(total)}\x1b[K"
                )
                print(progress, end="", file=sys.stderr, flush=True)
            if (memory := region.load()) is not None:
                _write_region(archive, index, memory)
                for entry in region.entries:
                    entry.region = index
            done += region.size
    finally:
        if showing:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _write_region(archive: zipfile.ZipFile, index: int, memory: torch.Tensor) -> None:
    with archive.open(region_name(index), "w", force_zip64=True) as member:
        try:
            torch.save(memory, member)
        except RuntimeError as error:  # torch's writer buries a full disk under an error of its own
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
