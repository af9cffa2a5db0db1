import io
import json
import os
import signal
import sys
import time
import zipfile

import pytest
import torch
from support import ROOT

import saferepr

FORMAT_1 = ROOT / "tests" / "replay" / "faultfile" / "format-1.fault"
FAULT = "x = torch.tensor([5]).cuda()\nlarge = torch.ones(1 << 21).cuda()\nlarge[:3][x].item()\n"


def rewritten(change=None, **members):
    """The bytes of the format-1 file, with its manifest changed."""
    with (
        zipfile.ZipFile(FORMAT_1) as original,
        zipfile.ZipFile(data := io.BytesIO(), "w", 8) as copy,
    ):
        contents = {name: original.read(name) for name in original.namelist()}
        manifest = json.loads(contents["manifest.json"]) | (change or {})
        for name, content in (contents | {"manifest.json": json.dumps(manifest)} | members).items():
            if content is not None:
                copy.writestr(name, content)
    return data.getvalue()


def test_format_1_opens_whole(programs):
    shown = programs.saferepr("show", "--json", FORMAT_1).json
    assert (shown["format"], shown["diagnosis"]["value"]) == (1, 1420)
    assert shown["diagnosis"]["user"] == {
        "file": "/project/train.py",
        "line": 21,
        "function": "forward",
    }
    text = programs.saferepr("show", FORMAT_1).out
    assert "index 1420 is out of range for Captioner.embed" in text
    assert "captions  Tensor[11, 1] int64 cuda:0 (device lost; value at the fault) = [" in text
    replay = programs.saferepr("replay", "--json", FORMAT_1).json
    start = "frame" if sys.version_info[:2] == (3, 11) else "operator"  # code is for one Python
    assert (replay["outcome"], replay["start"]) == ("reproduced", start), replay["notes"]


def test_show_needs_no_torch_and_runs_no_code(programs):
    without = "import sys; sys.modules['torch'] = sys.modules['pickle'] = None; import runpy; "
    done = programs.python(
        "-c", without + "runpy.run_module('saferepr', run_name='__main__')", "show", FORMAT_1
    )
    assert done.status == 0 and "index 1420" in done.out, done.err


BAD = {
    "does not exist": None,
    "is empty": lambda: b"",
    "is cut short or damaged": lambda: FORMAT_1.read_bytes()[:-99],
    "is not a saferepr fault file": lambda: b"import torch",
    "it is a zip without a manifest": lambda: rewritten(**{"manifest.json": None}),
    "its manifest is not JSON": lambda: rewritten(**{"manifest.json": "[" * 10**5}),
    "is too large": lambda: rewritten(**{"manifest.json": " " * (33 << 20)}),
    "has format 3; this saferepr reads up to 1. Upgrade": lambda: rewritten({"format": 3}),
    "has no valid 'frames'": lambda: rewritten({"frames": [1]}),
    "tensors/0.pt is missing": lambda: rewritten(**{"tensors/0.pt": None}),
}


@pytest.mark.parametrize("command", ["show", "replay"])
@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_gets_one_line_and_exit_code_2(programs, command, cause):
    if BAD[cause]:
        programs.fault_file.write_bytes(BAD[cause]())
    done = programs.saferepr(command, "--json", programs.fault_file)
    [line] = done.err.splitlines()
    assert (done.status, done.out) == (2, "") and "run.fault" in line and cause in line


def test_a_flipped_bit_in_a_tensor_is_noticed_before_a_replay(programs):
    data = bytearray(FORMAT_1.read_bytes())
    data[zipfile.ZipFile(FORMAT_1).getinfo("tensors/0.pt").header_offset + 200] ^= 1
    programs.fault_file.write_bytes(data)
    done = programs.saferepr("replay", programs.fault_file)
    assert done.status == 2 and "damaged" in done.err


def test_text_from_a_file_cannot_steer_a_terminal(programs):
    evil = "\x1b]0;owned\x07\x9b2J\u202e"
    at = {"file": evil, "line": 1, "function": evil}
    frames = [{"location": at, "when": evil, "variables": {evil: evil}}]
    programs.fault_file.write_bytes(
        rewritten({"report": evil, "frames": frames, "skipped": [evil]})
    )
    for arguments in (["show"], ["show", "--json"], ["replay"]):
        done = programs.saferepr(*arguments, programs.fault_file)
        assert "owned" in done.out and set(done.out + done.err).isdisjoint("\x1b\x07\x9b\u202e")


def test_a_saved_file_is_private_and_its_tensors_load_as_weights_only(tmp_path):
    def step(weights):
        return saferepr.save(tmp_path / "run.fault")

    path = step(torch.arange(3))
    assert path.stat().st_mode & 0o777 == 0o600
    with zipfile.ZipFile(path) as archive:
        stored = torch.load(io.BytesIO(archive.read("tensors/0.pt")), weights_only=True)
    assert stored.view(torch.int64).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["no/folder/run.fault"], "cannot be written: No such file"),
        (["."], "not a regular file"),
        ([3], "takes the path of a file, not 3"),
        (["run.fault", "frame"], "target must be a frame, a traceback or an exception, not str"),
    ],
)
def test_save_names_what_is_wrong(arguments, cause, tmp_path):
    with pytest.raises(saferepr.SafereprError, match=cause):
        saferepr.save(*arguments)
    assert list(tmp_path.iterdir()) == []


def test_a_slow_save_shows_progress_on_a_terminal(monkeypatch):
    def step(first, second):
        saferepr.save("run.fault")

    save = torch.save
    monkeypatch.setattr(torch, "save", lambda *args: (time.sleep(1.1), save(*args)))
    screen, terminal = os.openpty()
    monkeypatch.setattr(sys, "stderr", os.fdopen(terminal, "w"))
    step(torch.ones(256), torch.ones(256))
    assert b"saving tensors, 1 KiB of 2 KiB" in os.read(screen, 1000)


@pytest.mark.cuda
def test_only_the_newest_five_automatic_files_are_kept(programs):
    mine = [
        programs.write("", f"state/{name}", header="")
        for name in ("mine.fault", "train-0412.fault")
    ]
    script, saved = programs.write(FAULT), []
    for _ in range(7):
        saved.append(programs.saferepr("run", script).err.split()[-1])
    assert sorted(map(str, (programs.folder / "state").iterdir())) == sorted(
        [*map(str, mine), *saved[2:]]
    )


@pytest.mark.cuda
@pytest.mark.parametrize("trouble", ["full disk", "no folder"])
def test_trouble_with_the_disk_costs_only_the_file(programs, trouble):
    script = programs.write(FAULT)
    programs.fault_file.write_text("earlier")
    if trouble == "full disk":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, 5 << 20))\n"
        done = programs.run(programs.write(limit + FAULT))
    else:
        done = programs.saferepr("run", script, SAFEREPR_DIR=str(programs.fault_file / "state"))
    assert done.status == 1 and "AcceleratorError" in done.err and "saferepr: index 5" in done.err
    assert "no fault file was saved" in done.err
    assert programs.fault_file.read_text() == "earlier" and len(os.listdir()) == 2
