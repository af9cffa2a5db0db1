"""A report's work is counted in calls and parsed text, which no other process can disturb."""

import runpy
import sys
from pathlib import Path

import pytest

import saferepr
from saferepr._base import source_code

pytestmark = pytest.mark.cuda

PROGRAM = """
import torch

def descend(depth, ids):
    for step in range(2):
        return descend(depth - 1, ids) if depth else torch.ones(3).cuda()[ids]
"""


def work_of_a_report(depth, filler, monkeypatch):
    path = Path(f"deep_{depth}_{filler}.py").resolve()
    path.write_text("unused = 0\n" * filler + PROGRAM)
    program, parse, work = runpy.run_path(str(path)), source_code.parse, 0

    def count(*event):
        nonlocal work
        work += 1

    def counting_parse(source):
        nonlocal work
        work += source.count("\n")
        return parse(source)

    with monkeypatch.context() as patch, pytest.raises(saferepr.BadOperandError) as caught:
        patch.setattr(source_code, "parse", counting_parse)
        sys.setprofile(count)
        try:
            program["descend"](depth, program["torch"].tensor([7]).cuda())
        finally:
            sys.setprofile(None)
    assert "ids[0] = 7" in str(caught.value.diagnosis)
    assert caught.value.diagnosis.to_dict()["counters"] == {"step": 0}
    return work


def test_a_reports_work_does_not_grow_with_the_stacks_depth_times_the_files_length(monkeypatch):
    saferepr.install("guard", save=False)
    work_of_a_report(1, 0, monkeypatch)  # The first report imports its modules.
    lines = 2000
    shallow, deep = (
        work_of_a_report(depth, lines, monkeypatch) - work_of_a_report(depth, 0, monkeypatch)
        for depth in (2, 40)
    )
    assert lines < shallow and deep < shallow + 3 * lines
