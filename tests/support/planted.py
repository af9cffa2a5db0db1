"""Seeded training programs. Each has one planted bad label, and decoys for every other claim."""

import random
import textwrap
from dataclasses import dataclass

# The decoy's labels go up to the bad value, for a wider head, so equal numbers abound.
PRELUDE = """\
import itertools
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, random_split

torch.manual_seed({seed})

def make(lowest, classes, bad=None):
    labels = torch.randint(classes, (24,))
    if bad is not None:
        labels[bad] = classes
    made = TensorDataset(torch.randn(24, 4), labels + lowest)
    made.is_planted = bad is not None
    return made

def backwards(records):
    return default_collate(records[::-1])

def shadowing(scores, wanted):
    y, dataset = wanted.flip(0) * 0, make(0, {classes})
    for step in range(3):
        pass
    for i in range(2):
        loss = F.cross_entropy(scores, wanted if i else y)
    return loss

head, wide = torch.nn.Linear(4, {classes}).to(DEVICE), torch.nn.Linear(4, 20).to(DEVICE)
"""
SPLITS = [
    ("held_out = {data}", "held_out"),
    ("splits = {{'train': dataset, 'test': {data}}}", "splits['test']"),
    ("full = {data}\npart = Subset(full, [{bad}, *range(1, 12)])", "part"),
    ("parts = random_split({data}, [24, 0])", "parts[0]"),
    ("", "{data}"),
]
FINISHED_LOOP = """\
global_step = 0
for step, (x, y) in enumerate(DataLoader(dataset, {size})):
    x, y = x.to(DEVICE), y.to(DEVICE)
    F.cross_entropy(wide(x), y)
    global_step += 1"""
# Each has the loop's header, and the lines that draw from the other loader.
LOOPS = [
    ("for i, (x, y) in enumerate({loader}):", ""),
    ("for i, batch in enumerate({loader}):", "x, y = batch"),
    ("for i, ((u, v), (x, y)) in enumerate(zip(DataLoader(dataset, {size}), {loader})):", "+"),
    ("for i, (u, v) in enumerate(DataLoader(dataset, {size})):", "x, y = next(ours)+"),
    ("for i, (x, y) in enumerate({loader}):", "u, v = next(theirs)+"),
]
OTHER_LOSS = "u, v = u.to(DEVICE), v.to(DEVICE)\nF.cross_entropy(wide(u), v)"
# Each has the lowest label in the data, the lines that make the labels, and their expression.
LABELS = {
    "moved": (0, "y = y.to(DEVICE)", "y"),
    "moved in the call": (0, "", "y.to(DEVICE)"),
    "in a dict": (0, "given = {'labels': y.to(DEVICE)}", "given['labels']"),
    "computed": (1, "y = y.to(DEVICE)\nlabels = y - 1  # ORIGIN", "labels"),
    "overwritten": (1, "y = y.to(DEVICE) - 1  # ORIGIN", "y"),
    "unrelated": (
        0,
        "y = y.to(DEVICE)\nlabels = torch.full_like(y, {classes} * (i == 2))",
        "labels",
    ),
}


@dataclass
class Planted:
    source: str
    value: int
    record: int | None  # The bad label of some programs comes from no record.
    size: int
    counters: set[str]  # These count the loops around the culprit, in the frame that trains.


def indented(*parts):
    return textwrap.indent("\n".join(filter(None, parts)), "    ")


def planted(seed):
    choose = random.Random(seed)
    classes, size = choose.choice([2, 3, 10]), choose.choice([1, 1, 2, 4, 4])
    kind, bad = choose.choice(list(LABELS)), choose.randrange(12, 24)
    lowest, making, labels = LABELS[kind]
    record = None if kind == "unrelated" else bad
    holding, data = (
        each.format(data=f"make({lowest}, {classes}, {record})", bad=bad)
        for each in choose.choice(SPLITS)
    )
    options = choose.choice(["", ", shuffle=True", ", collate_fn=backwards"])
    loader = f"DataLoader({data}, {size}{options})"
    lines = [f"dataset = make(0, {classes + 1})", holding]
    header, drawing = choose.choice(LOOPS)
    if "ours" in drawing or choose.random() < 0.6:
        lines, loader = [*lines, f"loader = {loader}"], "loader"
    lines += ["ours = iter(loader)"] * ("ours" in drawing)
    lines += [f"theirs = iter(DataLoader(dataset, {size}))"] * ("theirs" in drawing)
    call = choose.choice(["F.cross_entropy", "F.cross_entropy", "shadowing"])
    moving, x = choose.choice([("x = x.to(DEVICE)", "x"), ("", "x.to(DEVICE)")])
    body = [drawing.rstrip("+"), OTHER_LOSS * drawing.endswith("+"), moving]
    body += [making.replace("{classes}", str(classes)), f"loss = {call}(head({x}), {labels})"]
    loop = [header.format(loader=loader, size=size), indented(*body, "seen += 1")]
    loop = [FINISHED_LOOP.format(size=size)] * choose.randrange(2) + loop
    counters = {"i", "seen"}
    if choose.random() < 0.5:
        loop, counters = ["for epoch in range(5, 7):", indented(*loop)], {*counters, "epoch"}
    lines += ["seen = 100", *loop, "loss.item()"]
    if choose.random() < 0.5:
        lines = ["def main():", indented(*lines), "main()"]
    source = PRELUDE.format(seed=seed, classes=classes) + "\n".join(filter(None, lines)) + "\n"
    return Planted(source, classes, record, size, counters)
