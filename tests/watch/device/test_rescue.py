import contextlib
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from support.faults import cuda, kill, prepare_fault, prepare_opaque_fault, surface

import saferepr

pytestmark = pytest.mark.cuda


def readers():
    """The readers that this test has started, which are no children of its process."""
    marks = {f"SAFEREPR_DIR={os.environ['SAFEREPR_DIR']}".encode(), b"CUDA_VISIBLE_DEVICES=GPU"}
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if all(mark in (folder / "environ").read_bytes() for mark in marks):
                found.append(int(folder.name))
    return found


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_expandable_segments():
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    saferepr.install()
    values = torch.arange(6_000_000)  # it spans several chunks
    large = values.cuda()
    assert torch.cuda.memory_snapshot()[0]["is_expandable"]
    kill()
    assert saferepr.recover(large).equal(values)


def test_a_segment_made_just_before_the_fault_and_held_by_no_frame():
    saferepr.install()
    fault, holder = prepare_fault(), type("Holder", (), {})()
    prepare_fault()
    holder.tensor = torch.full((8 << 20,), 7, dtype=torch.uint8, device="cuda")
    fault()
    surface()
    assert saferepr.recover(holder.tensor).unique().tolist() == [7]


@pytest.mark.parametrize(
    ("switch", "pause"),
    [("CUDA_LAUNCH_BLOCKING=0", 0), ("CUDA_LAUNCH_BLOCKING=1", 0), ("CUDARIG_SURFACE_AFTER=1", 1)],
)
def test_a_segment_made_just_before_the_fault_after_a_long_calm(monkeypatch, switch, pause):
    monkeypatch.setenv(*switch.split("="))
    saferepr.install()
    fault, index = prepare_fault(), cuda([0])
    for _ in range(500):
        index[index]
    tensor = torch.empty(8 << 20, dtype=torch.uint8, device="cuda")[:3].fill_(7)
    if pause:
        time.sleep(0.002)
    with contextlib.suppress(RuntimeError):
        fault()
    surface()
    assert saferepr.recover(tensor).tolist() == [7, 7, 7]


def test_an_operand_too_large_to_witness_in_a_segment_made_just_before_the_fault(monkeypatch):
    monkeypatch.setenv("CUDARIG_SURFACE_AFTER", "1")
    saferepr.install()
    table, index = cuda([1]), cuda([0])
    for _ in range(500):
        table[index]
    with contextlib.suppress(RuntimeError):
        table[torch.full((1 << 18,), 5, device="cuda")]
    assert saferepr.diagnose(surface()).to_dict()["value"] == 5


def test_addresses_reused_after_empty_cache():
    saferepr.install()
    fault = prepare_fault()
    for value in range(4):
        tensor = None
        torch.cuda.empty_cache()
        tensor = torch.full((8 << 20,), value, dtype=torch.int32, device="cuda")
        prepare_fault()
    fault()
    surface()
    assert saferepr.recover(tensor).unique().tolist() == [3]


def test_a_program_that_makes_no_watched_call():
    saferepr.install()
    fault, weights = prepare_opaque_fault(), cuda([1.0, 2.0]) * 2
    [device] = saferepr._watch.device.devices.in_use()
    made = device.prepare_rescue()
    assert eventually(lambda: cuda([0]) is not None and (device.passed_unwatched(0) or 0) >= made)
    fault()
    surface()
    assert saferepr.recover(weights).tolist() == [2, 4]


@pytest.mark.parametrize("first", ["user", "saferepr"])
def test_a_user_who_records_memory_history_finds_only_their_own(first):
    if first == "saferepr":
        saferepr.install()
    fault = prepare_fault()
    torch.cuda.memory._record_memory_history(max_entries=1000)
    saferepr.install()
    before = torch.ones(5, device="cuda")
    [entry] = [
        e for e in torch.cuda.memory._snapshot()["device_traces"][0] if e["action"] == "alloc"
    ]
    assert entry["addr"] == before.data_ptr() and entry["frames"]
    fault()
    after = before * 2
    surface()
    assert (saferepr.source(before), saferepr.source(after)) == ("rescued", "uncomputed")


def test_ages_survive_a_reset_of_the_statistics():
    saferepr.install()
    fault, before = prepare_fault(), cuda([1.0]) * 2
    torch.cuda.reset_accumulated_memory_stats()
    fault()
    torch.cuda.reset_accumulated_memory_stats()
    after = before * 2
    surface()
    assert (saferepr.source(before), saferepr.source(after)) == ("rescued", "uncomputed")


def test_when_the_history_has_lost_the_fault_nothing_later_is_called_rescued():
    saferepr.install()
    fault = prepare_fault()
    fault()
    late = torch.empty(3, device="cuda")
    for _ in range(25_000):
        torch.empty(300, device="cuda")
    surface()
    assert saferepr.source(late) in ("unsure", "uncomputed")


def break_rescue(how, monkeypatch):
    if how in ("CUDARIG_IPC=0", "CUDARIG_READER_OOM=1"):
        monkeypatch.setenv(*how.split("="))
        return
    # Python's own variables are ignored by the reader, so its interpreter is replaced.
    with open("python", "w") as script:
        script.write(f"#!/bin/sh\n{how}\n")
    os.chmod("python", 0o755)
    monkeypatch.setattr("sys.executable", os.path.abspath("python"))


@pytest.mark.rig
@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("CUDARIG_IPC=0", "no IPC here"),
        ("CUDARIG_READER_OOM=1", "out of memory (it needs about 600 MB"),
        ("exec sleep 1000", "the reader did not answer"),
        ("kill -9 $$", "the reader could not start"),
    ],
)
def test_without_rescue_the_witness_gives_the_value_and_a_replay(
    how, reason, monkeypatch, programs
):
    def look_up(embed, ids):
        return embed(ids).tolist()

    with monkeypatch.context() as broken:
        break_rescue(how, broken)
        if "sleep" in how:
            broken.setattr("saferepr._watch.device.rescue.reader._START_SECONDS", 1.0)
        saferepr.install(save=False)
        embed, ids = torch.nn.Embedding(4, 2).cuda(), cuda([1, 9])
        with pytest.raises(RuntimeError) as caught:
            look_up(embed, ids)
        assert saferepr.diagnose().to_dict()["value"] == 9
        assert (saferepr.source(ids), saferepr.source(embed.weight)) == ("witnessed", "lost")
        assert repr(ids).endswith("(device lost; value copied just before the fault) = [1, 9]")
        assert reason in repr(embed.weight) and "guard mode" in repr(embed.weight)
        assert eventually(lambda: not readers())
        if "sleep" in how:
            return  # Saving would wait for the reader again.
        saferepr.save(programs.fault_file, caught.value)
    replay = programs.python("-m", "saferepr", "replay", "--json", programs.fault_file).json
    assert (replay["outcome"], replay["inputs"]["ids"]) == ("reproduced", "witnessed")
    assert replay["stand_ins"] == ["embed.weight"]


@pytest.mark.rig
def test_without_rescue_or_a_witness_no_line_is_blamed(monkeypatch):
    monkeypatch.setenv("CUDARIG_IPC", "0")
    saferepr.install()
    cuda([1.0])[torch.full((1 << 18,), 5).cuda()]
    diagnosis = saferepr.diagnose(surface())
    assert diagnosis.to_dict()["kind"] == "unknown"
    assert "whose operand could not be read" in str(diagnosis) and "--mode guard" in str(diagnosis)


def test_a_reader_that_is_killed_is_replaced_and_one_that_stops_is_given_up():
    saferepr.install()
    tensor = cuda([3])
    kill()
    assert saferepr.source(tensor) == "rescued"
    os.kill(*readers(), signal.SIGKILL)
    assert saferepr.recover(tensor).tolist() == [3]
    os.kill(*readers(), signal.SIGSTOP)
    assert "the reader did not answer" in repr(tensor)
    assert eventually(lambda: not readers())


@pytest.mark.rig
@pytest.mark.parametrize("how", ["CUDARIG_READER_OOM=1", "kill -9 $$"])
def test_a_reader_that_could_not_start_is_tried_again(how, monkeypatch):
    saferepr.install(save=False)
    table, index = cuda([3.0]), torch.full((1 << 18,), 5).cuda()
    with monkeypatch.context() as broken:
        break_rescue(how, broken)
        with pytest.raises(RuntimeError):
            table[index].tolist()
        assert (saferepr.source(table), saferepr.diagnose().to_dict()["kind"]) == (
            "lost",
            "unknown",
        )
    assert saferepr.recover(table, strict=False).tolist() == [3]
    assert saferepr.diagnose().to_dict()["value"] == 5


def test_a_reader_that_is_slow_to_start_is_waited_for_and_sees_only_its_gpu(monkeypatch):
    monkeypatch.setenv("CUDARIG_DEVICES", "2")
    break_rescue(
        f'echo $CUDA_VISIBLE_DEVICES >seen; sleep 6; exec {sys.executable} "$@"', monkeypatch
    )
    saferepr.install(save=False)
    torch.cuda.set_device(last := torch.cuda.device_count() - 1)
    tensor = cuda([3])
    kill()
    assert saferepr.recover(tensor).tolist() == [3]
    assert Path("seen").read_text() == f"GPU-{torch.cuda.get_device_properties(last).uuid}\n"


def test_no_reader_outlives_a_parent_that_is_killed(programs):
    script = programs.write("""
        import os
        x = torch.tensor([5]).cuda()
        x[x]
        print(saferepr.source(x), flush=True)
        os.kill(os.getpid(), 9)
    """)
    assert programs.run(script).out == "rescued\n" and eventually(lambda: not readers())


@pytest.mark.rig
def test_rescue_is_distrusted_if_it_contradicts_a_witness():
    import cudarig

    saferepr.install()
    x, index = cuda([1.0]), cuda([7])
    x[index]
    ctypes.memset(cudarig._runtime.cudarig_backing(index.data_ptr()), 0, 8)
    assert saferepr.diagnose().to_dict()["value"] == 7
    assert "none are trusted" in repr(x)
