"""Follows the guide from top to bottom, as its reader would."""

import re
from pathlib import Path

import pytest
from support import ROOT

GUIDE = (ROOT / "docs" / "guide.md").read_text(encoding="utf-8")


def edited(source, diff):
    old, new = (
        "".join(line[1:] for line in diff.splitlines(keepends=True) if line.startswith(sign))
        for sign in "-+"
    )
    assert source.count(old) == 1
    return source.replace(old, new)


def type_in(programs, command):
    program, *arguments = command.split()
    done = programs.saferepr(*arguments) if program == "saferepr" else programs.python(*arguments)
    return (done.out + done.err).replace(f"{programs.folder}/", "")


@pytest.mark.cuda
def test_its_commands_print_what_it_shows_and_the_resumed_run_ends_as_a_fixed_one(programs):
    script, versions, screen = Path("train.py"), [], ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", GUIDE, re.DOTALL):
        if language in ("python", "diff"):
            versions.append(edited(versions[-1], block) if versions else block)
            script.write_text(versions[-1], encoding="utf-8")
        elif language == "sh":
            screen = type_in(programs, block)
        else:  # On a GPU the error may surface elsewhere.
            shown = {line for line in block.splitlines() if "surfaced later" not in line}
            assert shown <= set(screen.splitlines()), screen
    _, fixed, _ = versions
    script.write_text(fixed, encoding="utf-8")
    assert screen.startswith("last loss") and screen == type_in(programs, "python train.py")


def test_it_explains_every_row_of_a_report():
    package = ROOT / "saferepr"
    files = [
        *(package / "_inspect/diagnosis").rglob("*.py"),
        *(package / "_hosts/session").glob("*.py"),
    ]
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    table = GUIDE.partition("| Row |")[2].partition("\n\n")[0]
    written_out = re.findall(r'Row\(\s*"(\w+)"', source)
    computed = ("holders", "cpu", "show")
    assert set(re.findall(r"`(\w+)`", table)) == {*written_out, *computed}
    assert "`through`" in GUIDE and "`called from`" in GUIDE
