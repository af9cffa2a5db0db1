import os
import pty
import re
import subprocess
import sys

import pytest
from support import CASES

pytestmark = pytest.mark.cuda

CODE = re.compile("\x1b\\[[0-9;]*m")


def on_a_terminal(*arguments, **env):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "saferepr", *arguments]
    env = os.environ | {"TERM": "xterm", "NO_COLOR": "", "PYTHON_COLORS": "0"} | env
    subprocess.run(command, stdout=terminal, stderr=terminal, env=env)
    return os.read(screen, 1 << 16).decode().replace("\r\n", "\n")


def test_a_report_has_colour_only_on_a_terminal_that_wants_it(programs):
    report = on_a_terminal("run", "--save", programs.fault_file, CASES / "guilty_batch.py")
    assert (
        "\x1b[1msaferepr: target -1" in report and "  \x1b[36mreplay\x1b[0m    saferepr" in report
    )

    plain = programs.saferepr("show", programs.fault_file).out
    shown = on_a_terminal("show", programs.fault_file)
    assert CODE.sub("", shown) == plain and not CODE.search(plain)
    assert re.findall("\x1b\\[36m(\\w+)", shown)[:2] == ["value", "near"]
    assert on_a_terminal("show", programs.fault_file, NO_COLOR="1") == plain
    assert on_a_terminal("show", programs.fault_file, TERM="dumb") == plain
