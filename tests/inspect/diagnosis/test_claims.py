"""No name, record, counter or origin is false in generated programs, and few are left out.

The truth comes from running each program on the CPU, where it stops at the culprit.
"""

import functools
import traceback
from collections import Counter
from pathlib import Path

import pytest
from support import forking
from support.planted import planted

import saferepr

pytestmark = pytest.mark.cuda


def error_of(path, device):
    with pytest.raises((RuntimeError, IndexError)) as caught:
        exec(compile(path.read_text(), str(path), "exec"), {"DEVICE": device})
    return caught.value


def frames_of(error, path):
    """The program's frames, innermost first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [frame for frame in frames[::-1] if frame.f_code.co_filename == str(path)]


def evaluated(expression, frames):
    """The expression's value in the innermost frame in which its name means anything."""
    for frame in frames:
        try:
            return eval(expression, frame.f_globals, frame.f_locals)
        except NameError:
            continue
    raise AssertionError(f"{expression} is no expression of the program's")


def check_origin(origin, program, frames):
    lines = program.source.splitlines()
    if origin["location"] is None:
        assert origin["input"] != "v", origin
        assert (evaluated(origin["input"], frames) == program.value).any(), origin
    else:
        line = lines[origin["location"]["line"] - 1]
        assert line.endswith("# ORIGIN") or "full_like" in line, origin


def claims_checked(seed, mode, with_replay=False):
    """Checks all that the diagnosis claims, and returns which claims it has made."""
    program, path = planted(seed), Path(f"train_{seed}.py").resolve()
    path.write_text(program.source)
    # The CPU's batches must not be noted, since they would be twins of the device's.
    saferepr.install("render")
    frames = frames_of(error_of(path, "cpu"), path)
    saferepr.install(mode, save=False)
    error = error_of(path, "cuda")
    found = (diagnosis := saferepr.diagnose(error)).to_dict()
    origin = saferepr.replay(error).to_dict()["origin"] if with_replay else None
    context = f"seed {seed}\n{program.source}\n{diagnosis}"
    assert found["value"] == program.value, context
    if variable := found["variable"]:
        value = evaluated(variable["name"], frames)[tuple(variable["position"])]
        assert value == program.value and variable["name"] != "v", context
    if records := found["records"]:
        assert program.record in records and len(records) <= program.size, context
    if dataset := found["dataset"]:
        assert evaluated(dataset, frames).is_planted, context
    training = next(frame.f_locals for frame in frames if "seen" in frame.f_locals)
    assert found["counters"] == {name: training[name] for name in program.counters}, context
    if origin:
        check_origin(origin, program, frames)
    made = {"variable": variable, "records": records, "dataset": dataset, "origin": origin}
    made |= {"one record": records and len(records) == 1, "traceable": program.record}
    made |= {"origin's line": origin and origin["location"]}
    return Counter(name for name, claim in made.items() if claim)


def test_under_guard_no_claim_is_false_and_most_are_made():
    made = sum((claims_checked(seed, "guard") for seed in range(150)), Counter())
    print(made)
    assert made["variable"] >= 135
    assert made["records"] >= 0.75 * made["traceable"] >= 80
    assert made["one record"] >= 0.6 * made["traceable"]
    assert made["dataset"] >= 0.85 * made["records"]


def test_after_a_real_fault_no_claim_or_origin_is_false_and_most_are_made():
    checks = (
        functools.partial(claims_checked, seed, "watch", seed % 3 == 0) for seed in range(200, 218)
    )
    made = sum(map(forking.call, checks), Counter())
    print(made)
    assert made["variable"] >= 14
    assert made["records"] >= 0.7 * made["traceable"] >= 8
    assert made["dataset"] >= 0.8 * made["records"]
    assert made["origin"] >= 5 and made["origin's line"] >= 1
