"""The real build precedes the tests. Here a compiler misbehaves, or hands out that build."""

import os
import shutil
import signal
import subprocess
import time

import pytest
from support import ROOT, forking
from support.debuggers import debug, run_to_line

from saferepr._watch.recorder.native.build import Build

pytestmark = [pytest.mark.cuda, pytest.mark.native]

PROGRAM = """
    saferepr.install()
    torch.ones(2).cuda()
    print("native" if "recorder.so" in open("/proc/self/maps").read() else "python")
"""
COMPILER = """#!/bin/bash
echo "$$ $(nice)" >>{folder}/runs
echo half >"${{@: -1}}"
while [ -e {folder}/hold ]; do sleep 0.05; done
[ ! -e {folder}/fail ] || {{ echo "error: no such luck"; exit 1; }}
[ -e {folder}/garble ] || cp {library} "${{@: -1}}"
"""


class Machine:
    def __init__(self, programs, monkeypatch):
        self.programs, self.folder = programs, programs.folder
        self.script = programs.write(PROGRAM)
        library = forking.call(lambda: Build().load().__file__)
        compiler = programs.write(COMPILER.format(folder=self.folder, library=library), "cxx", "")
        compiler.chmod(0o755)
        (self.folder / "runs").touch()
        monkeypatch.setenv("CXX", str(compiler))
        monkeypatch.setenv("XDG_CACHE_HOME", str(self.folder / "cache"))
        monkeypatch.delenv("SAFEREPR_RECORDER")

    def run(self, **env):
        done = self.programs.saferepr("run", self.script, **env)
        assert done.status == 0, done.err
        return done.out.strip(), done.err

    def recorder_row(self):
        # Without IPC the doctor spares itself its longest checks.
        lines = self.programs.saferepr("doctor", CUDARIG_IPC="0").out.splitlines()
        return next(line for line in lines if line.startswith("  recorder"))

    def compilers(self):
        """The process number and the niceness of each one that has started."""
        lines = (self.folder / "runs").read_text().splitlines()
        return [tuple(map(int, line.split())) for line in lines]

    def wait_for_builds(self):
        for lock in self.folder.glob("cache/saferepr/*/lock"):
            subprocess.run(["flock", lock, "true"], check=True)


@pytest.fixture
def machine(programs, monkeypatch):
    return Machine(programs, monkeypatch)


def test_one_of_many_ranks_builds_in_the_background_for_the_next_run(machine):
    (hold := machine.folder / "hold").touch()
    assert [machine.run() for _ in range(3)] == [("python", "")] * 3
    hold.unlink()
    machine.wait_for_builds()
    assert machine.run() == ("native", "")
    assert [niceness for _, niceness in machine.compilers()] == [19]
    assert machine.run(SAFEREPR_RECORDER="python") == ("python", "")


def test_a_killed_build_is_not_loaded_and_is_tried_again(machine):
    (hold := machine.folder / "hold").touch()
    machine.run()
    while not machine.compilers():
        time.sleep(0.05)
    os.kill(machine.compilers()[0][0], signal.SIGKILL)
    machine.wait_for_builds()
    assert machine.run() == ("python", "")
    hold.unlink()
    machine.wait_for_builds()
    assert (machine.run(), len(machine.compilers())) == (("native", ""), 2)


@pytest.mark.parametrize(("flaw", "reason"), [("fail", "build failed"), ("garble", "be loaded")])
def test_a_failure_is_remembered_until_the_doctor_tries_again(machine, flaw, reason):
    (machine.folder / flaw).touch()
    row = machine.recorder_row()
    assert "Python" in row and reason in row
    assert machine.run() == ("python", "")
    recorder, said = machine.run(SAFEREPR_RECORDER="native")
    assert recorder == "python" and "recording in Python" in said and "failure.log" in said
    assert len(machine.compilers()) == 1
    (machine.folder / flaw).unlink()
    assert machine.recorder_row().split() == ["recorder", "native"]


@pytest.mark.parametrize("damage", [lambda data: data[:9000], lambda data: data[:-1] + b"?"])
def test_a_damaged_build_is_never_loaded_and_is_built_again(machine, damage):
    Build().run(in_background=False)
    [library] = machine.folder.glob("cache/saferepr/*/recorder.so")
    library.write_bytes(damage(library.read_bytes()))
    (hold := machine.folder / "hold").touch()
    assert machine.run() == ("python", "")
    hold.unlink()
    machine.wait_for_builds()
    assert (machine.run(), len(machine.compilers())) == (("native", ""), 2)


def test_a_build_of_other_sources_is_not_loaded(machine):
    Build().run(in_background=False)
    assert machine.run() == ("native", "")
    shutil.copytree(ROOT / "saferepr", machine.folder / "saferepr")
    with open(machine.folder / "saferepr/_watch/recorder/native/marks.h", "a") as source:
        source.write("// A later release has this line.\n")
    (machine.folder / "fail").touch()
    assert machine.programs.python(machine.script).out == "python\n"


def test_without_a_compiler_python_records_and_says_so_only_if_native_was_asked_for(machine):
    assert machine.run(CXX="no-such-compiler") == ("python", "")
    recorder, said = machine.run(CXX="no-such-compiler", SAFEREPR_RECORDER="native")
    assert recorder == "python" and "no-such-compiler, which is missing" in said


def test_an_unasked_debug_session_uses_a_build_and_never_starts_one(machine):
    def is_native():
        with debug("debugpy", script) as session:
            _, frame = run_to_line(session, script, 3)
            return session.evaluate(frame, "'recorder.so' in open('/proc/self/maps').read()").value

    script = machine.programs.write("import torch\ntorch.ones(2).cuda()\nprint()", "own.py", "")
    assert (is_native(), machine.compilers()) == ("False", [])
    Build().run(in_background=False)
    assert is_native() == "True"
