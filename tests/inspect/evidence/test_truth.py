"""What saferepr gives as fact is what the same program held when it failed on the CPU."""

import random
import re
import runpy
import sys
import traceback

import pytest
import torch
from support import forking, generated
from support.debuggers import debug, run_to_uncaught

import saferepr

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("either_recorder")]

TENSOR = re.compile(r"Tensor\[\d\] int64 cuda:0 (?:\(device lost; value at the fault\) )?= ")
DISCLAIMED = "(may have changed since)"


def run(script, device, bad_lookup):
    """The frames of the program's error, outermost first, or else its globals."""
    sys.argv = [str(script), device, str(bad_lookup)]
    try:
        return runpy.run_path(str(script))
    except (IndexError, RuntimeError) as error:
        frames = traceback.walk_tb(error.__traceback__)
        return [at for at in frames if at[0].f_code.co_filename == str(script)]


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(plain, value))
    return value.tolist() if torch.is_tensor(value) else value


class Truth:
    def __init__(self, programs, seed):
        self.script = programs.write(generated.program(seed), header="")
        lookups = run(self.script, "cpu", 0)["Run"].lookups
        self.bad_lookup = random.Random(seed).randint(lookups // 4, lookups)
        frames = run(self.script, "cpu", self.bad_lookup)
        self.lines = {frame.f_code.co_name: line for frame, line in frames}
        self.variables = {frame.f_code.co_name: dict(frame.f_locals) for frame, _ in frames}
        self.memory = {tensor.memory: tensor for tensor in self.variables["<module>"]["Run"].kept}

    def check(self, function, name, text):
        expected = (self.variables["<module>"] | self.variables[function])[name]
        if type(expected).__name__ == "Box":
            assert DISCLAIMED in text
        else:
            assert TENSOR.sub("", text) == repr(plain(expected)), (function, name)


@pytest.mark.parametrize("seed", range(24))
def test_the_report_and_show_match_the_cpu(programs, seed):
    truth = Truth(programs, seed)
    mode = "guard" if seed % 6 == 5 else "watch"
    report = programs.run(truth.script, "cuda", truth.bad_lookup, mode=mode).err

    places = re.findall(
        r"train\.py:(\d+) in ([\w<>]+)(?:, with (.*))?\n", report.partition("saferepr: ")[2]
    )
    assert {function: int(line) for line, function, _ in places} == truth.lines
    for _, function, counters in places:
        for name, value in re.findall(r"(\w+) = (\d+)", counters):
            truth.check(function, name, value)
    innermost = truth.variables[places[0][1]]
    for expression, text in re.findall(r"  then +(\S+) = (.*)", report):
        expected = eval(expression, truth.variables["<module>"], innermost)
        assert TENSOR.sub("", text) == repr(plain(expected))

    frames = programs.saferepr("show", "--json", programs.fault_file).json["frames"]
    then = {f["location"]["function"]: f["variables"] for f in frames if f["when"] == "culprit"}
    assert list(then) == list(truth.lines)
    for function, variables in then.items():
        assert {"state", "a", "b", "n", "step"} <= set(variables)
        for name, text in variables.items():
            truth.check(function, name, text)


@pytest.mark.parametrize("seed", range(12))
def test_a_tensor_that_is_called_rescued_has_the_values_that_it_had_on_the_cpu(programs, seed):
    def rescued():
        saferepr.install(save=False)
        frames = run(truth.script, "cuda", truth.bad_lookup)
        held = [dict(frame.f_locals) for frame, _ in frames]
        tensors = [t for t in torch.utils._pytree.tree_leaves(held) if torch.is_tensor(t)]
        return [
            (t.memory, (t.shape, t.stride(), t.storage_offset()), saferepr.recover(t).tolist())
            for t in [*tensors, tagged_start(frames)]
            if saferepr.source(t) == "rescued"
        ]

    def tagged_start(frames):
        start = frames[0][0].f_globals["Run"].start
        start.memory = 0
        return start

    truth = Truth(programs, seed)
    memory = truth.memory | {0: torch.arange(4)}
    found = forking.call(rescued)
    assert found and all(number in memory for number, _, _ in found)
    assert [v for *_, v in found] == [memory[n].as_strided(*at).tolist() for n, at, _ in found]


@pytest.mark.parametrize(("debugger", "seed"), [("debugpy", 30), ("pycharm", 31)])
def test_the_debuggers_fault_entry_matches_the_cpu(programs, debugger, seed):
    truth = Truth(programs, seed)
    with debug(debugger, truth.script, "cuda", str(truth.bad_lookup)) as session:
        _, frame = run_to_uncaught(session, truth.script)
        facts = session.variables(session.locals(frame)["CUDA fault"])
        for function in truth.lines:
            then = session.variables(facts[f"then, in {function}"])
            assert f"box {DISCLAIMED}" in then
            for name in {"a", "b", "n", "step", "pair"} & truth.variables[function].keys():
                truth.check(function, name, then[name].value)
            items = session.variables(then["state"]).items()
            state = {key.partition(" (")[0].strip("'"): item for key, item in items}
            expected = plain(truth.variables[function]["state"])
            assert TENSOR.sub("", state["h"].value) == repr(expected["h"])
            assert state["pos"].value == repr(expected["pos"])


def test_under_guard_a_tensor_that_a_handler_has_changed_is_not_shown_as_it_was(programs):
    script = programs.write("""
        def look(table, ids, counts):
            try:
                table[ids]
            finally:
                table.add_(5), counts.append(1)
        look(torch.ones(1).cuda(), torch.tensor([3]).cuda(), [0])
    """)
    programs.run(script, mode="guard")
    frames = programs.saferepr("show", "--json", programs.fault_file).json["frames"]
    then = next(f for f in frames if f["location"]["function"] == "look")["variables"]
    assert (then["table"], then["counts"]) == ("(not kept)", "[0]")
