"""Every program in cases/ gives the answer that its docstring expects."""

import json
import re
import sys

import pytest
from support import CASES
from support.programs import marked, place

HAS_COLUMNS = sys.version_info >= (3, 11)

pytestmark = pytest.mark.cuda


def expected(case):
    words = re.search(r"^expect: (.*)", case.read_text(), re.MULTILINE)[1].split()
    return dict(word.split("=") for word in words)


BAD_OPERANDS = [c for c in sorted(CASES.glob("*.py")) if expected(c)["kind"] == "bad-operand"]
each_bad_operand = pytest.mark.parametrize("case", BAD_OPERANDS, ids=lambda case: case.stem)


def check(diagnosis, case):
    assert {key: str(diagnosis[key]) for key in expected(case)} == expected(case)
    assert place(diagnosis["user"]) == marked(case)


@each_bad_operand
def test_watch_names_the_culprit_and_the_replay_reproduces_it_from_user_code(programs, case):
    done = programs.run(case)
    assert done.err.count("saferepr replay ") == 1, done.err
    check(programs.diagnosis(), case)
    replay = programs.replay()
    # On Python 3.10 its pinned labels count as unsure, so only the operator is replayed.
    start = "operator" if case.stem == "pinned_batches" and not HAS_COLUMNS else "frame"
    assert (replay["outcome"], replay["start"]) == ("reproduced", start), replay
    assert place(replay["error"]["stack"][-1]) == marked(case)
    if case.stem == "bce_nan":
        assert place(replay["nan_origin"]["location"]) == marked(case, "NAN ORIGIN")
        assert set(replay["inputs"]) == {"sizes", "mask", "self.score.weight", "self.score.bias"}
    elif case.stem == "diverged_weights":
        assert replay["nan_origin"] == {"location": None, "through": None, "input": "net[0].weight"}
    else:
        assert replay["nan_origin"] is None


@pytest.mark.native
@pytest.mark.rig
@each_bad_operand
def test_both_recorders_give_the_same_diagnosis_and_variables(programs, case):
    def shown(recorder):
        script = programs.write(
            f"torch.manual_seed(0)\nimport runpy\nrunpy.run_path({str(case)!r})"
        )
        programs.run(script, SAFEREPR_RECORDER=recorder, CUDARIG_SURFACE_AFTER="1000")
        saved = programs.saferepr("show", "--json", programs.fault_file).json
        programs.fault_file.unlink()
        at_culprit = [frame for frame in saved["frames"] if frame["when"] == "culprit"]
        return re.sub(r"0x[0-9a-f]+", "", json.dumps([saved["diagnosis"], at_culprit], indent=1))

    assert shown("native") == shown("python")


@each_bad_operand
def test_guard_gives_the_same_answer_and_the_device_lives(programs, case):
    done = programs.run(case, mode="guard")
    assert "device-side assert" not in done.err
    check(programs.diagnosis(), case)
    replay = programs.replay()
    assert (replay["outcome"], replay["start"]) == ("reproduced", "frame"), replay


SWITCHES = [
    "CUDARIG_LAG=40",
    "CUDARIG_SURFACE_AFTER=1",
    "CUDARIG_SURFACE_AFTER=7",
    "CUDARIG_BUSY_POLLS=5",
    "CUDA_LAUNCH_BLOCKING=1",
]


@pytest.mark.rig
@pytest.mark.parametrize(
    ("case", "switch"),
    [(case, SWITCHES[(2 * n + k) % 5]) for n, case in enumerate(BAD_OPERANDS) for k in (0, 1)],
    ids=lambda each: getattr(each, "stem", each),
)
def test_the_answer_does_not_depend_on_when_marks_land_or_errors_surface(programs, case, switch):
    check(programs.diagnose(case, **dict([switch.split("=")])), case)


@pytest.mark.rig
def test_the_report_lies_under_the_untouched_traceback(programs, monkeypatch):
    # Otherwise the error could surface at another line in each of the two runs.
    monkeypatch.delenv("CUDARIG_SURFACE_AFTER", raising=False)
    case = CASES / "small_embedding.py"
    stock, watched = programs.python(case), programs.python("-m", "saferepr", "run", case)
    traceback, report = watched.err.split("\nsaferepr: ")
    assert traceback.partition("Traceback")[2] == stock.err.partition("Traceback")[2]
    assert watched.status == stock.status == 1
    [saved] = (programs.folder / "state").iterdir()
    lines = [line for line in report.replace(f"{CASES}/", "").splitlines() if " near " not in line]
    surfaced = re.search(r"small_embedding.py:\d+; that", report)[0]
    if sys.version_info < (3, 11):  # it has no columns
        lines.insert(4, "            ^^^^^^^^^^^^^^^^^^^^")
    assert lines == [
        "index 1420 is out of range for Captioner.embed, which has 1000 rows",
        "",
        "  small_embedding.py:21 in forward",
        "    words = self.embed(captions)  # CULPRIT",
        "            ^^^^^^^^^^^^^^^^^^^^",
        "  called from small_embedding.py:40 in train",
        "  called from small_embedding.py:46 in <module>",
        "",
        "  value     captions[7, 0] = 1420; allowed 0 to 999. The other 10 are fine",
        "  indexed   self.embed.weight, float32[1000, 8]",
        f"  note      the error surfaced later, at {surfaced} line is not at fault",
        "  help      one bad value among good ones: look at where that one came from first",
        f"  replay    saferepr replay {saved}",
    ]


def test_the_report_gives_the_step_and_the_batch_as_they_were_then(programs):
    report = programs.run(CASES / "guilty_batch.py").err
    assert "with step = 7" in report
    assert re.search(r"near +y\[0:7\] = \[\d, \d, \d, -1, ", report), report


@pytest.mark.skipif(not HAS_COLUMNS, reason="its line has two operations")
def test_a_mismatch_names_both_sides_and_a_cpu_run_cannot_show_it(programs):
    case = CASES / "mixed_devices.py"
    report = programs.run(case).err
    assert "saferepr: targets is on cpu, but positive is on cuda:0" in report
    assert "move one to the other's device" in report
    assert "saferepr show" in report and "saferepr replay" not in report
    assert "saferepr replay" not in programs.saferepr("show", programs.fault_file).out
    check(programs.diagnosis(), case)
    replay = programs.replay()
    assert (
        replay["outcome"] == "unsupported" and "cannot show a device mismatch" in replay["notes"][0]
    )


@pytest.mark.rig
def test_an_opaque_fault_gets_a_span_and_no_line_is_blamed(programs):
    case = CASES / "opaque_kernel.py"
    report = programs.run(case).err
    diagnosis = programs.diagnosis()
    assert (diagnosis["kind"], diagnosis["user"], diagnosis["stack"]) == ("unknown", None, [])
    assert (diagnosis["after"]["line"], diagnosis["before"]["line"]) == (23, 17)
    assert "an illegal memory access" in report and "CUDA_LAUNCH_BLOCKING=1 python" in report
    replay = programs.replay()
    assert replay["outcome"] == "passed"
    assert any("cannot show a fault inside a custom kernel" in note for note in replay["notes"])
