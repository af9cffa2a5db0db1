"""The diagnosis of tensors that met on different devices."""

from __future__ import annotations

from collections import defaultdict

import torch

from saferepr._base.places import Owner, users_location
from saferepr._base.text import listed, one_line
from saferepr._base.views import plain_torch
from saferepr._base.walking import is_a
from saferepr._inspect.diagnosis.diagnosis import Diagnosis, Facts, Row, quoted
from saferepr._inspect.diagnosis.finding.sides import Side, devices_of, sides_of
from saferepr._inspect.diagnosis.target import Position, message_of, of_traceback


def diagnose_mismatch(error: BaseException) -> Diagnosis | None:
    target = of_traceback(error.__traceback__)
    if (user := users_location(target.stack)) is None:
        return None
    positions = target.positions
    outside = [n for n, at in enumerate(positions) if at.owner is not Owner.TORCH]
    depth = max(n for n in outside if positions[n].location == user)
    by_device: dict[torch.device | None, list[Side]] = defaultdict(list)
    with plain_torch():
        for side in sides_of(positions, depth, message_of(error)):
            by_device[side.device].append(side)
        groups = list(by_device.values())
        stray = _misplaced(groups, positions) if len(groups) == 2 else None
    groups.sort(key=lambda group: group is not stray)
    rows = [Row(str(group[0].device), listed([side.text for side in group])) for group in groups]
    headline, hint = "tensors on different devices meet in one operator", None
    if len(groups) > 1:
        one, other = groups[0][0], groups[1][0]
        headline = f"{one.text} is on {one.device}, but {other.text} is on {other.device}"
        hint = _advice(stray, other) if stray else _neutral_advice(groups)
        rows.append(Row("help", hint))
    else:
        said = one_line(message_of(error))
        rows.append(Row("note", f"the device of an operand is unknown; torch said: {said}"))
    excerpt = [str(user), *quoted(user)]
    if (inner := positions[outside[-1]].location) != user:
        excerpt += [f"through {inner}", *quoted(inner)]
    gpus = [group[0].device for group in groups if group is not stray]
    facts = Facts(
        kind="device-mismatch",
        device=next((str(each) for each in gpus if each and each.type != "cpu"), None),
        stack=target.stack,
        user=user,
        surfaced=user,
        operand=stray[0].text if stray else None,
        hint=hint,
    )
    return Diagnosis(headline, facts, excerpt, rows)


def _misplaced(groups: list[list[Side]], positions: list[Position]) -> list[Side] | None:
    """The side that the evidence speaks against, if it speaks against only one."""
    left_behind = [group for group in groups if all(side.is_left_behind for side in group)]
    on_cpu = [group for group in groups if str(group[0].device) == "cpu"]
    if not on_cpu:
        return left_behind[0] if len(left_behind) == 1 else None
    # A large table may be kept on the CPU on purpose, and so may a part of a model.
    if on_cpu[0] not in left_behind and any(side.is_indexed for side in on_cpu[0]):
        return None
    return None if _has_weight(on_cpu[0]) and _spans_devices(positions) else on_cpu[0]


def _has_weight(group: list[Side]) -> bool:
    return any(is_a(side.tensor, torch.nn.Parameter) for side in group)


def _spans_devices(positions: list[Position]) -> bool:
    """Whether the outermost module that was running has weights on several devices."""
    selves = (at.variables.get("self") for at in positions)
    model = next((each for each in selves if is_a(each, torch.nn.Module)), None)
    return model is not None and len(devices_of(model)) > 1


def _advice(stray: list[Side], other: Side) -> str:
    blame = f"probably misplaced: {listed([side.text for side in stray], 3)}"
    if stray[0].is_left_behind:
        return (
            f"{blame}; create it on {other.device}, or use register_buffer, since moving a module "
            "leaves a plain attribute behind"
        )
    # A parameter that is moved by itself is no longer a leaf, and is not trained.
    movable = "its module" if _has_weight(stray) else "it"
    return f"{blame}; create it on {other.device}, or move {movable} there"


def _neutral_advice(groups: list[list[Side]]) -> str:
    layers = [group for group in groups if _has_weight(group)]
    if len(groups) == 2 and len(layers) == 1:
        layer, other = layers[0][0], next(g for g in groups if g is not layers[0])[0]
        return f"if the layer is meant to be on {layer.device}, move {other.text} there first"
    return "either may be where it is meant to be: move one to the other's device first"
