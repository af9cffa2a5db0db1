"""saferepr keeps its own errors from the program, and does not keep quiet about them."""

import pytest

from saferepr._inspect.diagnosis.finding import finder

pytestmark = pytest.mark.cuda

PROGRAM = "print(torch.arange(3).cuda()[[2]].item())\nx = torch.tensor([5]).cuda()\nx[x].item()\n"


@pytest.fixture(autouse=True)
def as_for_users(monkeypatch):
    monkeypatch.delenv("SAFEREPR_DEBUG")


def run(programs):
    done = programs.run(programs.write(PROGRAM))
    assert (done.status, done.out) == (1, "2\n") and done.err.count("Traceback") == 1
    assert "AcceleratorError" in done.err
    return done.err


@pytest.mark.parametrize("broken", ["wrappers._spans_to_witness", "ledger.MarkedCall"])
def test_the_report_says_which_part_was_off_and_the_doctor_shows_it(programs, monkeypatch, broken):
    with monkeypatch.context() as patched:
        patched.setenv("SAFEREPR_RECORDER", "python")
        patched.setattr(f"saferepr._watch.recorder.{broken}", None)
        report = run(programs)
    assert "the culprit is unknown" in report and "without marks" not in report
    assert "part of saferepr was off, since watching operators failed: TypeError" in report
    doctor = programs.saferepr("doctor", CUDA_VISIBLE_DEVICES="").out
    assert doctor.count("watching operators: TypeError: 'NoneType' object is not callable") == 1


@pytest.mark.native
def test_the_native_recorder_outlives_a_failure_in_what_it_asks_of_python(programs, monkeypatch):
    monkeypatch.setattr("saferepr._watch.recorder.native.bridge.plan_for", None)
    report = run(programs)
    assert "index 5 is out of range" in report and "since watching operators failed" in report


def test_a_diagnosis_that_fails_says_so(programs, monkeypatch):
    monkeypatch.setattr(finder, "diagnose", None)
    assert "saferepr: the device has faulted, but the diagnosis failed" in run(programs)
    assert "the report: TypeError" in (programs.folder / "state" / "errors.log").read_text()
