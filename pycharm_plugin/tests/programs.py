"""The user's programs."""

import textwrap

from make_bundle import ROOT


def write(folder, source, name="train.py"):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source), encoding="utf-8")
    return path


def case(folder, name):
    return write(folder, (ROOT / "tests" / "cases" / name).read_text(encoding="utf-8"), name)


def line_of(path, text):
    lines = path.read_text(encoding="utf-8").splitlines()
    [number] = [n for n, line in enumerate(lines, 1) if text in line]
    return number
