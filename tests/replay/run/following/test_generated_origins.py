"""Seeded programs in which one line makes the bad value, among decoys that make an equal one."""

import random

import pytest
import torch

from saferepr._replay.run.following.inspector import Inspector

# Each keeps every element. Applied to the elements' numbers, it tells where they go.
MOVES = [
    "{}.flip(0)",
    "{}.roll(3)",
    "{}.view(2, -1).T.flatten()",
    "torch.cat([{0}[5:], {0}[:5]])",
    "{}[order]",
    "{}.gather(0, order)",
    "torch.zeros_like({0}).scatter(0, order, {0})",
    "torch.where(order < 4, {0}, {0}.clone())",
    "{}.double().to(x.dtype) * 1",
    "torch.stack([{0}, {0}])[1]",
]


def program(draw, making):
    """Its lines, and the number of the one that makes the only bad element which is looked up."""
    places = draw.sample(range(8), 3)
    steps = [f"x[{place}:{place + 1}] {making}" for place in places]
    lines = [*steps, *draw.choices(MOVES, k=4)]
    draw.shuffle(lines)
    order, numbers, made_by = torch.tensor(draw.sample(range(8), 8)), torch.arange(8), {}
    for number, line in enumerate(lines, 1):
        if line in steps:
            made_by[int(numbers[places[steps.index(line)]])] = number
        else:
            numbers = eval(line.format("x", "x"), {"torch": torch, "order": order, "x": numbers})
    element, line = draw.choice(sorted(made_by.items()))
    source = [each if each in steps else f"x = {each.format('x', 'x')}" for each in lines]
    return source, order, numbers.tolist().index(element), line if len(made_by) == 3 else None


@pytest.mark.parametrize(
    ("making", "start", "use"),
    [
        (".add_(9)", 1, "torch.ones(10)[x[{0}:{0} + 1]]"),
        (".neg_().log_()", 0.5, "torch.bernoulli(x[{0}:{0} + 1])"),
    ],
    ids=["index", "nan"],
)
def test_no_origin_is_false_and_all_are_given(making, start, use):
    found = []
    for seed in range(100):
        lines, order, place, expected = program(random.Random(seed), making)
        if expected is None:  # Two lines changed the same element.
            continue
        names = {"torch": torch, "order": order, "x": torch.full((8,), start)}
        code = compile("\n".join([*lines, use.format(place)]), "generated.py", "exec")
        with pytest.raises((IndexError, RuntimeError)), Inspector(True, 10, None) as inspector:
            exec(code, names)
        origin = inspector.finding.origin
        assert origin is None or origin.location.line == expected, lines
        found.append(origin is not None)
    assert len(found) > 50 and all(found)
