"""A replay never touches the user's files or services."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.cuda

FRAME = """
import logging, multiprocessing, os, pathlib, shutil, socket, sqlite3, subprocess, sys
def side_effects(x):
    if x.is_cpu:
{}
def step(x, ids):
    side_effects(x)
    return x[ids].item()
step(torch.ones(2).cuda(), torch.tensor([5]).cuda())
"""


def program(programs, *lines):
    return programs.write(FRAME.format("\n".join(f"        {line}" for line in lines)))


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.needs("safetensors")
def test_writes_and_deletions_go_to_a_scratch_folder(programs):
    for name in ("log.txt", "best.pt", "old.pt", "moved.txt", "runs/1/events"):
        programs.write("kept", name, header="")
    script = program(
        programs,
        "with open('log.txt', 'a') as log: log.write(' and more')",
        "assert pathlib.Path('log.txt').read_text() == 'kept and more'",
        "logging.basicConfig(filename='train.log'); logging.error('hello')",
        "os.makedirs('out/deep'); torch.save(x, 'out/deep/last.pt'); torch.save(x, 'best.pt')",
        "assert torch.load('best.pt').equal(x)",
        "import numpy; numpy.save('array.npy', x.numpy())",
        "import safetensors.torch; safetensors.torch.save_file({'x': x}, 'x.safetensors')",
        "sqlite3.connect('runs.db').execute('create table t (a)')",
        "os.remove('old.pt'); shutil.rmtree('runs'); os.replace('moved.txt', 'there.txt')",
        "shutil.copy('log.txt', 'copy.txt'); pathlib.Path('done').touch()",
        "assert not os.path.exists('old.pt')",
    )
    programs.run(script)
    before = snapshot(programs.folder)
    replay = programs.replay()
    assert snapshot(programs.folder) == before
    assert replay["start"] == "frame" and len(replay["notes"]) == 1, replay["notes"]
    assert replay["notes"][0].startswith("kept in a scratch folder: changes to log.txt")


def test_no_file_changes_through_shared_memory_a_mapping_or_a_descriptor(programs):
    def state(path):
        return path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns

    kept = programs.write("precious", "kept.txt", header="")
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as temporary:
        (shared := Path(temporary.name)).write_bytes(b"precious")
        attempts = [
            *(
                f"torch.from_file('{p}', True, 4, dtype=torch.uint8).add_(1)"
                for p in (shared, kept)
            ),
            f"import ctypes; c = ctypes.CDLL(None); c.write(c.open(b'{shared}', 1), b'x', 1)",
            f"import multiprocessing.shared_memory as m; m.SharedMemory('{shared.name}').unlink()",
            "os.fchmod(os.open('kept.txt', os.O_RDONLY), 0o600)",
            "os.utime(os.open('kept.txt', os.O_RDONLY), (1, 1))",
            "os.write(os.open('kept.txt', os.O_WRONLY, dir_fd=os.open('.', os.O_RDONLY)), b'x')",
            "open(f\"/proc/self/fd/{os.open('kept.txt', os.O_RDONLY)}\", 'w').write('x')",
            "os.write(inherited, b'x')",
            "open('/dev/stderr', 'w').close()",
        ]
        lines = [f"try: {attempt}\n        except Exception: pass" for attempt in attempts]
        with kept.open("ab") as log:
            programs.run(program(programs, f"inherited = {log.fileno()}", *lines))
            before = state(shared), state(kept)
            command = [sys.executable, "-m", "saferepr", "replay", "--pdb", programs.fault_file]
            with (errors := programs.write("earlier", "errors.log", header="")).open("ab") as err:
                pipes = {"stdout": subprocess.PIPE, "stderr": err, "pass_fds": [log.fileno()]}
                done = subprocess.run(command, input="q\n", text=True, **pipes)
        assert (state(shared), state(kept)) == before and errors.read_text().startswith("earlier")
    assert "reproduced, from the frame" in done.stdout


def test_the_temporary_folder_may_lie_behind_a_link(programs):
    (programs.folder / "real").mkdir()
    (link := programs.folder / "link").symlink_to("real")
    hidden = "assert os.environ['CUDA_VISIBLE_DEVICES'] == '-1' and not torch.cuda.is_available()"
    programs.run(program(programs, "import tempfile; tempfile.TemporaryFile().write(b'x')", hidden))
    done = programs.python("-m", "saferepr", "replay", programs.fault_file, TMPDIR=str(link))
    assert "reproduced, from the frame" in done.out and "note" not in done.out, done.out + done.err
    assert list(link.iterdir()) == []


def test_processes_and_sockets_are_refused(programs):
    with socket.create_server(("127.0.0.1", 0)) as service:
        attempts = [
            "subprocess.run(['touch', 'ran'])",
            "os.system('touch ran')",
            "multiprocessing.get_context('spawn').Process(target=os.mkdir, args=['ran']).start()",
            f"socket.socket().connect({service.getsockname()})",
        ]
        lines = [f"try: {attempt}\n        except PermissionError: pass" for attempt in attempts]
        programs.run(program(programs, *lines))
        replay = programs.replay()
        service.setblocking(False)
        with pytest.raises(BlockingIOError):
            service.accept()
    assert not (programs.folder / "ran").exists()
    assert replay["notes"] == [
        f"the replay was not allowed to {what}" for what in ("start a process", "use the network")
    ]


def test_a_refused_statement_is_passed_over(programs):
    programs.run(program(programs, "subprocess.run(['touch', 'ran'])"))
    replay = programs.replay()
    assert (replay["outcome"], replay["start"]) == ("reproduced", "frame")


def test_the_original_and_its_variables_are_unchanged(programs):
    script = programs.write("""
        def step(history, counter, x):
            history.append(1), counter.add_(1)
            state = torch.get_rng_state()
            saferepr.replay()
            print(history, counter.item(), x.device, torch.get_rng_state().equal(state))
        step([], torch.zeros(1), torch.ones(1).cuda())
    """)
    assert programs.run(script).out == "[1] 1.0 cuda:0 True\n"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_endless_replay_can_be_ended_and_leaves_nothing_behind(programs, ending):
    programs.run(program(programs, "print('pid', os.getpid(), flush=True)", "while True: pass"))
    (temporary := programs.folder / "temporary").mkdir()
    command = [sys.executable, "-m", "saferepr", "replay", programs.fault_file]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(temporary)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        child = next(line.split()[1] for line in parent.stderr if line.startswith(b"pid"))
        parent.send_signal(ending)
        assert parent.stderr.read() == b""  # it ends once no process holds it
    assert parent.returncode == (130 if ending == signal.SIGINT else -ending)
    assert list(temporary.iterdir()) == [] and int(child) != parent.pid
