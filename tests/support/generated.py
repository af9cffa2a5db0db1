"""Seeded programs that change their variables in every way, and fault at one of many lookups."""

import random

# `Run` is given to the program. It numbers the tensors' memory, so that two runs can be compared.
PRELUDE = """
import sys, torch

class Run:
    device, bad_lookup = sys.argv[1], int(sys.argv[2])
    lookups, made, kept = 0, 0, []
    indices = torch.tensor([0, 9]).to(device)
    start = torch.arange(4).to(device)

def tagged(tensor, memory):
    tensor.memory = memory
    return tensor

def fresh(like=None):
    Run.made += 1
    tensor = Run.start + 100 * Run.made if like is None else like + 7
    Run.kept += [tensor] if Run.device == "cpu" else []
    return tagged(tensor, Run.made)

def index():
    Run.lookups += 1
    is_bad = int(Run.lookups == Run.bad_lookup)
    return Run.indices[is_bad : is_bad + 1]

class Box:
    def __init__(self):
        self.count, self.tensor = 0, fresh()

    def __repr__(self):
        return f"Box({self.count})"

"""
TENSORS = ["a", "b", "shared", "state['h']", "state['items'][0]", "box.tensor"]
COUNTERS = ["n", "global_step", "state['pos']", "box.count"]
DEPTH = 3


def statement(choose, depth):
    one, other, counter = choose.choice(TENSORS), choose.choice(TENSORS), choose.choice(COUNTERS)
    simple = [
        f"{one} = fresh()",
        f"{one} = fresh({other})",
        f"{one} = {other}",
        f"{one}.add_({choose.randint(1, 5)})",
        f"{one} = tagged({other}[len({other}) // 2 :], {other}.memory)",
        f"{one} = tagged({other}[:: min(2, len({other}))], {other}.memory)",
        f"{counter} += 1",
        "state['items'] = [*state['items'][-2:], fresh()]",
        "state['items'].reverse()",
        f"pair = {one}, {counter}",
        "fresh()",
        *[f"{one}[index()]"] * 2,
    ]
    calls = [f"level{depth + 1}(state, box, {one})"] * 3 if depth < DEPTH else []
    return choose.choice(simple + calls)


def body(choose, depth):
    lines = ["b, n = fresh(), 0", "for step in range(2):"]
    inner = [statement(choose, depth) for _ in range(7)]
    inner.insert(choose.randrange(8), "a[index()]")
    if depth < DEPTH:
        inner.insert(choose.randrange(9), f"level{depth + 1}(state, box, b)")
    return lines + [f"    {line}" for line in inner]


def program(seed):
    """It takes the device, and the number of the lookup that faults."""
    choose, lines = random.Random(seed), []
    for depth in range(1, DEPTH + 1):
        lines += [f"def level{depth}(state, box, a):", "    global shared, global_step"]
        lines += [f"    {line}" for line in body(choose, depth)]
    lines += ["a, shared, global_step, box = fresh(), fresh(), 0, Box()"]
    lines += ["state = {'h': fresh(), 'pos': 0, 'items': [fresh()]}", *body(choose, 0)]
    return PRELUDE + "\n".join([*lines, "a.tolist()", ""])
