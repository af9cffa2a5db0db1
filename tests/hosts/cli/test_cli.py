import re
from pathlib import Path

import pytest

import saferepr

ABOUT = "import sys\nprint(__name__, sys.argv, sys.path[0], __file__, __spec__ and __spec__.name)\n"


def test_version_and_help(programs):
    assert programs.saferepr("--version").out == f"saferepr {saferepr.__version__}\n"
    listed = re.findall(r"^    (\w+) ", programs.saferepr("--help").out, re.MULTILINE)
    assert listed == ["run", "show", "replay", "demo", "doctor", "explain"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required: COMMAND"),
        (["run"], "run needs a script"),
        (["run", "missing.py"], "missing.py does not exist"),
        (["run", "--mode", "fast", "x.py"], "invalid choice: 'fast'"),
        (
            ["run", "--save", "no/folder/x.fault", "-m", "this"],
            "no/folder/x.fault cannot be written",
        ),
        (["replay", "--json", "--pdb", "x"], "cannot be combined"),
        (["explain", "missing.log"], "missing.log cannot be read"),
        (["show", "."], "is a folder"),
    ],
)
def test_a_bad_flag_or_file_is_named_and_gives_2(programs, arguments, cause):
    done = programs.saferepr(*arguments)
    assert (done.status, done.out) == (2, "") and cause in done.err


@pytest.mark.parametrize(
    ("source", "command"),
    [
        (ABOUT, ["tools/about.py", "--mode", "-m", "--help"]),
        (ABOUT, ["-m", "tools.about", "--save", "x"]),
        ("raise SystemExit('stop')", ["tools/about.py"]),
        ("raise KeyboardInterrupt", ["tools/about.py"]),
        ("def f():\n    1 / 0\nf()", ["tools/about.py"]),
        ("def broken(:", ["tools/about.py"]),
    ],
)
def test_run_behaves_as_python_does(programs, source, command):
    programs.write(source, "tools/about.py", header="")
    assert programs.python("-m", "saferepr", "run", *command) == programs.python(*command)


@pytest.mark.parametrize("gpu", [pytest.param(True, marks=pytest.mark.cuda), False])
def test_the_demo_tells_the_whole_story(programs, gpu):
    done = programs.python("-m", "saferepr", "demo", **{} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    story = [
        "device-side assert triggered",
        "Unable to get repr for <class 'torch.Tensor'>",
        "(device lost; value at the fault) = [",
        "(device lost; never computed)",
        ">>> captions.max()\n  tensor(1420)",
        "saferepr: index 1420 is out of range for Captioner.embed",
        "record    dataset[37]",
        "saferepr replay: reproduced",
    ]
    assert re.search(".*".join(map(re.escape, story)), done.out, re.DOTALL), done.out + done.err
    assert (done.status, "simulated" in done.out) == (0, not gpu)


def checks(output):
    return dict(re.findall(r"^  (\w+) +(ok|FAILED|not tested):", output, re.MULTILINE))


@pytest.mark.cuda
def test_the_doctor_proves_marks_rescue_and_replay(programs):
    done = programs.saferepr("doctor")
    assert checks(done.out) == dict.fromkeys(
        ["debuggers", "torch", "marks", "rescue", "replay"], "ok"
    )
    assert done.status == 0 and f"{Path.home()}/" not in done.out and "driver for CUDA" in done.out


@pytest.mark.rig
def test_the_doctor_says_what_is_lost_without_ipc(programs):
    done = programs.saferepr("doctor", CUDARIG_IPC="0")
    assert [checks(done.out)[name] for name in ("marks", "rescue", "replay")] == [
        "ok",
        "FAILED",
        "ok",
    ]
    assert done.status == 1 and re.search("no IPC here.*\n +you lose: .*\n +what to do: ", done.out)


def test_the_doctor_tests_what_it_can_without_a_gpu(programs):
    found = checks(programs.saferepr("doctor", CUDA_VISIBLE_DEVICES="").out)
    assert (found["marks"], found["replay"]) == ("not tested", "ok")
