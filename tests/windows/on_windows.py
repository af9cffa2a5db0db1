"""Run by `scripts/check-release windows`. The device is the demo's simulated one."""

import os
import subprocess
import sys
import time

import pytest
from dap_client import DapClient
from support.programs import Programs, marked, place

PROGRAM = """
import asyncio, multiprocessing, os, shutil, subprocess
from saferepr._hosts.cli.sample import watched_device
def side_effects(table):
    if table.is_cpu:
{}
def step(table, ids):
    side_effects(table)
    rows = table[ids]  # CULPRIT
    return rows.sum().item()
device, _ = watched_device()
step(torch.arange(4.0).to(device), torch.tensor([1, 9]).to(device))
"""
HEADLINE = "index 9 is out of range"


@pytest.fixture
def programs(tmp_path, monkeypatch):
    (folder := tmp_path / "Zoë's project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SAFEREPR_DEBUG", "1")
    monkeypatch.setenv("SAFEREPR_DIR", str(tmp_path / "state"))
    return Programs(folder)


def program(programs, *lines):
    return programs.write(
        PROGRAM.format("\n".join(f"        {line}" for line in lines or ["pass"]))
    )


def saferepr(programs, *arguments):
    return programs.python("-m", "saferepr", *arguments)


def run(programs, *lines, mode="watch"):
    script = program(programs, *lines)
    return saferepr(programs, "run", "--mode", mode, "--save", programs.fault_file, script)


def replay_notes(programs, *lines):
    run(programs, *lines)
    replay = saferepr(programs, "replay", "--json", programs.fault_file).json
    assert (replay["outcome"], replay["start"]) == ("reproduced", "frame"), replay
    return replay["notes"]


def test_the_demo_shows_dead_tensors_the_record_and_a_replay(programs):
    done = saferepr(programs, "demo")
    assert done.status == 0, done.out + done.err
    assert "(device lost; value at the fault) = [" in done.out and "dataset[37]" in done.out


def test_the_doctor_tests_what_it_can(programs):
    done = saferepr(programs, "doctor")
    assert done.status == 0 and "ok: the fault was reproduced" in done.out, done.out + done.err


@pytest.mark.parametrize("mode", ["watch", "guard"])
def test_a_fault_is_reported_saved_and_shown(programs, mode):
    done = run(programs, mode=mode)
    assert done.status == 1 and HEADLINE in done.err and "ids[1] = 9" in done.err, done.err
    assert ("device-side assert" in done.err) == (mode == "watch")
    shown = saferepr(programs, "show", "--json", programs.fault_file).json
    assert place(shown["diagnosis"]["user"]) == marked(programs.folder / "train.py")


def test_a_replay_sees_its_own_files_and_changes_none_of_the_users(programs):
    kept, old = programs.write("kept", "kept.txt", ""), programs.write("old", "old.txt", "")
    [note] = replay_notes(
        programs,
        "shutil.copy2('old.txt', 'kept.txt'); assert open('kept.txt').read() == 'old'",
        "os.mkdir('out'); torch.save(table, 'out/t.pt'); shutil.copy2('out/t.pt', 'copy.pt')",
        "assert os.path.isdir('out') and os.path.isfile('out/t.pt') and os.path.exists('copy.pt')",
        "os.remove('old.txt'); assert not os.path.exists('old.txt')",
    )
    assert note.startswith("kept in a scratch folder: changes to kept.txt")
    assert (kept.read_text(), old.read_text()) == ("kept", "old")
    assert sorted(os.listdir()) == ["kept.txt", "old.txt", "run.fault", "train.py"]


def test_a_replay_starts_no_process_but_may_have_an_event_loop(programs):
    attempts = [
        "multiprocessing.Process(target=os.mkdir, args=['ran']).start()",
        "subprocess.run('mkdir ran', shell=True)",
        "import multiprocessing.shared_memory as m; m.SharedMemory(create=True, size=8)",
    ]
    lines = [
        f"try: {attempt}; assert 0\n        except PermissionError: pass" for attempt in attempts
    ]
    notes = replay_notes(programs, "asyncio.run(asyncio.sleep(0))", *lines)
    refused = ("start a process", "use shared memory")
    assert notes == [f"the replay was not allowed to {what}" for what in refused]
    assert not os.path.exists("ran")


def test_a_replay_ends_when_its_parent_is_killed(programs):
    run(programs, "print('looping', flush=True)", "while True: pass")
    (temporary := programs.folder / "temporary").mkdir()
    command = [sys.executable, "-m", "saferepr", "replay", programs.fault_file]
    env = os.environ | {"TEMP": str(temporary)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=env) as parent:
        assert any(line.startswith(b"looping") for line in parent.stderr)
        parent.kill()
        deadline = time.monotonic() + 60
        while os.listdir(temporary) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert os.listdir(temporary) == [] and parent.stderr.read() == b""


def test_debugpy_stops_at_the_bad_line_under_guard_and_replays_it(programs):
    script = program(programs)
    with DapClient(sys.executable, script, timeout=180) as session:
        session.set_exception_filters(["uncaught"])
        session.run()
        frame = session.stack(session.wait_for_stop())[0]
        assert (os.path.basename(frame.file), frame.line) == marked(script)
        variables = session.locals(frame)
        assert variables["ids"].value == "Tensor[2] int64 sim:0 = [1, 9]"
        assert HEADLINE in variables["CUDA fault"].value
        assert "running" in session.evaluate(frame, "saferepr.replay()").value
        (child := session.accept_child()).run()
        frame = child.stack(child.wait_for_stop())[0]
        assert (os.path.basename(frame.file), frame.line) == marked(script)
        assert child.locals(frame)["ids"].value == "Tensor[2] int64 cpu = [1, 9]"
