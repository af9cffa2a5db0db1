"""The real build precedes the tests. Here a compiler misbehaves, or hands out that build."""

import os
import platform
import shutil
import signal
import subprocess
import time

import pytest
from support import ROOT, forking
from support.debuggers import debug, run_to_line
from support.programs import marked, place

from saferepr._watch.recorder.native.build import Build, UnavailableError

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
[ ! -e {folder}/fail ] || {{ cat {folder}/fail; exit 1; }}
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

    def wait_for(self, compilers):
        while len(self.compilers()) < compilers:
            time.sleep(0.05)
        self.wait_for_builds()

    def wait_for_builds(self):
        for lock in self.folder.glob("cache/saferepr/*/lock"):
            subprocess.run(["flock", lock, "true"], check=True)


@pytest.fixture
def machine(programs, monkeypatch):
    return Machine(programs, monkeypatch)


def test_one_of_many_ranks_builds_in_the_background(machine):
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
    (machine.folder / flaw).write_text("marks.h:7:3: error: no such luck")
    row = machine.recorder_row()
    assert "Python" in row and reason in row
    assert machine.run() == ("python", "")
    recorder, said = machine.run(SAFEREPR_RECORDER="native")
    assert recorder == "python" and "recording in Python" in said and reason in said
    assert len(machine.compilers()) == 1
    (machine.folder / flaw).unlink()
    assert machine.recorder_row().split() == ["recorder", "native"]


def test_a_build_that_failed_for_a_passing_reason_is_tried_again(machine):
    (fail := machine.folder / "fail").write_text("x.s:9: fatal error: No space left on device")
    machine.run()
    while not list(machine.folder.glob("cache/saferepr/*/failure*")):
        time.sleep(0.05)
    fail.unlink()
    machine.wait_for_builds()
    machine.run()
    machine.wait_for(compilers=2)
    assert machine.run() == ("native", "")


def test_a_compiler_that_fails_without_a_word_is_named_in_the_log_and_tried_again(
    monkeypatch, machine
):
    (machine.folder / "fail").touch()
    monkeypatch.setenv("CXX", "./cxx")
    Build().run(in_background=False)
    with pytest.raises(UnavailableError, match="tells; saferepr will try again"):
        Build().load()
    [log] = machine.folder.glob("cache/saferepr/*/failure*")
    assert log.read_text().startswith(f"This command ended with status 1: {machine.folder}/cxx ")
    assert len(machine.compilers()) == 1


def test_one_nodes_failure_leaves_the_others_alone(machine, monkeypatch):
    (fail := machine.folder / "fail").write_text("marks.h:7:3: error: no such luck")
    Build().run(in_background=False)
    fail.unlink()
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(platform, "node", lambda: "another")
        machine.run()
        machine.wait_for(compilers=2)
    assert machine.run() == ("native", "")


# The fault comes `calls_after` calls after the change, or else while the change is still to come.
CHANGING = """
    import os, sys, threading, time
    from saferepr._watch.recorder.active import recorder
    table, good, bad = (torch.tensor(v).cuda() for v in ([1.0, 2.0], [1], [7]))
    def is_native(): return type(recorder()).__name__ == "NativeRecorder"
    def look_up_on_the_cpu():
        while True: torch.ones(2)[torch.tensor([1])]
    threading.Thread(target=look_up_on_the_cpu, daemon=True).start()
    table[good]
    assert not is_native()
    if (calls_after := int(sys.argv[1])) < 0:
        table[bad]  # EARLY
    os.unlink("hold")
    deadline = time.monotonic() + (3 if calls_after < 0 else 60)
    while not is_native() and time.monotonic() < deadline:
        time.sleep(0.01) if calls_after < 0 else table[good]
    for step in range(calls_after + 1):
        table[bad if step == calls_after else good]  # LATE
    table.sum().item()
"""


@pytest.mark.parametrize("calls_after", [-1, 0, 300])
def test_a_run_changes_to_the_native_recorder_and_a_fault_at_any_moment_is_diagnosed(
    machine, calls_after
):
    (machine.folder / "hold").touch()
    script = machine.programs.write(CHANGING, "changing.py")
    done = machine.programs.run(script, calls_after)
    found = machine.programs.diagnosis()
    assert place(found["user"]) == marked(script, "EARLY" if calls_after < 0 else "LATE"), done.err
    assert found["value"] == 7
    assert found["counters"] == (None if calls_after < 0 else {"step": calls_after})


BUSY = """
import time, torch
table, index, started = torch.ones(2).cuda(), torch.tensor([1]).cuda(), time.monotonic()
def is_native(): return "recorder.so" in open("/proc/self/maps").read()
for _ in range(6000):
    table[index]
while time.monotonic() < started + 60 and not is_native():
    time.sleep(0.1)
print(is_native())
"""


def test_a_debug_session_starts_the_build_once_the_cost_matters(machine):
    script = machine.programs.write(BUSY, "own.py", "")
    with debug("debugpy", script) as session:
        _, frame = run_to_line(session, script, 9)
        assert session.evaluate(frame, "is_native()").value == "True"


def test_a_run_that_pays_and_cannot_be_native_says_so_once(machine):
    source = BUSY.replace("started + 60", "started + 0") + "time.sleep(3.5)"
    script = machine.programs.write(source, "own.py", "")
    said = machine.programs.saferepr("run", script, CXX="no-such-compiler").err
    assert said.count("saferepr: watching slows this program") == 1
    assert (
        "no-such-compiler, which is missing; once that is mended, `saferepr doctor` builds" in said
    )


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


def test_an_unasked_debug_session_uses_a_build_and_starts_none_for_a_few_calls(machine):
    def is_native():
        with debug("debugpy", script) as session:
            _, frame = run_to_line(session, script, 3)
            return session.evaluate(frame, "'recorder.so' in open('/proc/self/maps').read()").value

    script = machine.programs.write("import torch\ntorch.ones(2).cuda()\nprint()", "own.py", "")
    assert (is_native(), machine.compilers()) == ("False", [])
    Build().run(in_background=False)
    assert is_native() == "True"
