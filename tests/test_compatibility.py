"""The files that releases saved open whole, and a plugin of another release says so."""

import base64
import io
import json
import os
import re
import runpy
import shutil
import sys
import zipfile

import pytest
import torch
from support import ROOT
from support.debuggers import debug
from support.programs import place

import saferepr
from saferepr._hosts import editor

# The first release wrote it, for an Accelerate model that holds a lock.
EVERY_START = ROOT / "tests" / "replay" / "faultfile" / "format-1-every-start.fault"
STORED = ROOT / "tests" / "stored"
RELEASES = ["0.2.0", "0.3.0"]

same_python = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="its code is for 3.11")


def with_only_start(file, number):
    with zipfile.ZipFile(file) as whole, zipfile.ZipFile(data := io.BytesIO(), "w") as part:
        manifest = json.loads(whole.read("manifest.json"))
        manifest["starts"] = [manifest["starts"][number]]
        part.writestr("manifest.json", json.dumps(manifest))
        for name in set(whole.namelist()) - {"manifest.json"}:
            part.writestr(name, whole.read(name))
    return data.getvalue()


@pytest.mark.needs("accelerate")
@same_python
@pytest.mark.parametrize(("number", "kind"), [(0, "frame"), (3, "call"), (5, "operator")])
def test_each_kind_of_start_in_the_first_releases_fault_file_replays(programs, number, kind):
    programs.fault_file.write_bytes(with_only_start(EVERY_START, number))
    replay = programs.replay()
    assert (replay["outcome"], replay["start"]) == ("reproduced", kind), replay["notes"]
    assert kind == "operator" or replay["notes"] == ["placeholders were used for: a _thread.lock"]


@pytest.mark.parametrize(
    ("name", "records", "step"), [("0.2.0", [5], 2), ("0.3.0", None, 2), ("0.3.0-nan", [2, 3], 1)]
)
def test_a_released_fault_file_opens_whole(programs, name, records, step):
    with zipfile.ZipFile(file := STORED / f"{name}.fault") as archive:
        manifest = json.loads(archive.read("manifest.json"))
    shown = programs.saferepr("show", "--json", file).json
    diagnosis = shown["diagnosis"]
    assert diagnosis.items() >= manifest["diagnosis"].items()
    assert (shown["frames"], shown["report"]) == (manifest["frames"], manifest["report"])
    assert (diagnosis["records"], diagnosis["counters"]) == (records, {"step": step})


@same_python
@pytest.mark.parametrize("release", RELEASES)
def test_each_kind_of_start_in_a_later_releases_fault_file_replays(programs, release):
    for number, kind in [(0, "frame"), (2, "call"), (4, "operator")]:
        programs.fault_file.write_bytes(with_only_start(STORED / f"{release}.fault", number))
        replay = programs.replay()
        assert (replay["outcome"], replay["start"]) == ("reproduced", kind), replay["notes"]


@same_python
def test_a_released_fault_file_of_a_nan_replays_to_its_origin(programs):
    shutil.copy(STORED / "0.3.0-nan.fault", programs.fault_file)
    replay = programs.replay()
    assert replay["outcome"] == "reproduced", replay["notes"]
    assert place(replay["nan_origin"]["location"]) == ("diverge.py", 14)


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_checkpoint_resumes_its_training(release):
    saved = torch.load(STORED / f"{release}.pt", weights_only=True)
    assert (saved["format"], saved["counters"], saved["notes"]) == (1, {"step": 2}, [])
    program = runpy.run_path(str(STORED / "train.py"))
    trained, resumed = (program["set_up"]("cpu") for _ in range(2))
    program["train"](*trained, records=program["RECORDS"][:4])
    states = [saved["modules"]["model"], saved["optimizers"]["optimizer"]]
    for holder, state in zip(resumed, [*states, saved["schedulers"]["scheduler"]], strict=True):
        holder.load_state_dict(state)
    for holders in (trained, resumed):
        program["train"](*holders, records=program["RECORDS"][:4])
    torch.testing.assert_close(resumed[0].state_dict(), trained[0].state_dict())
    assert resumed[2].state_dict() == trained[2].state_dict()


@pytest.mark.parametrize(
    ("debugger", "version", "older"),
    [
        ("debugpy", "0.2.0", "saferepr in this interpreter"),
        ("pycharm", "0.10.0", "the editor's plugin"),
        ("pycharm", saferepr.__version__, None),
    ],
)
def test_the_debuggers_plugin_says_which_to_upgrade(programs, debugger, version, older):
    shutil.copytree(ROOT / "saferepr", package := programs.folder / "installed" / "saferepr")
    with open(package / "__init__.py", "a") as front:
        front.write(f"__version__ = {version!r}\n")
    script = programs.write("print('finished')", header="")
    path = os.pathsep.join([str(package.parent), str(ROOT / "saferepr" / "_ide")])
    with debug(debugger, script, env={"PYTHONPATH": path}) as session:
        session.run()
        assert session.wait_for_exit() == 0
    said = re.findall(r"saferepr: .*interpreter has (.*)", session.output)
    assert said == ([f"{version}. Upgrade {older}."] if older else [])


def test_a_request_of_an_earlier_plugin_that_no_longer_fits_says_to_upgrade_it():
    answer = json.loads(base64.b64decode(editor.ask("picture", "x").partition(":")[2]))
    assert answer["failure"].endswith("Upgrade the editor's plugin.")
