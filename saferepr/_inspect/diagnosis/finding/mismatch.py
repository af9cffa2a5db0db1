"""The diagnosis of tensors that met on different devices."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch

from saferepr._base.places import Owner, users_location
from saferepr._base.text import listed, one_line
from saferepr._base.views import plain_torch
from saferepr._inspect.diagnosis.diagnosis import Diagnosis, Facts, Row, quoted
from saferepr._inspect.diagnosis.names import named_at, tensors_in
from saferepr._inspect.diagnosis.target import Position, message_of, of_traceback

_MOST_TENSORS = 2000


def _placed(roots: Iterable[tuple[str, object]]) -> dict[str, torch.Tensor]:
    """Without CPU scalars, which may meet any device."""
    found = itertools.islice(tensors_in(roots), _MOST_TENSORS)
    return {
        name: t for name, t in found if isinstance(t, torch.Tensor) and (t.dim() or not t.is_cpu)
    }


def _named(position: Position) -> dict[str, torch.Tensor]:
    variables = {**position.frame.f_globals, **position.variables}
    return _placed(named_at(position.location, variables).items())


def _operands(positions: list[Position], user: Position) -> dict[str, torch.Tensor]:
    """Of the innermost expression that names both sides, by the user's names if possible."""
    users = _named(user)
    names = {id(tensor): name for name, tensor in users.items()}
    for position in reversed(positions[positions.index(user) :]):
        found = _named(position)
        if len({tensor.device for tensor in found.values()}) > 1:
            inner = "" if position is user else f" (in {position.location.function})"
            return {names.get(id(t), name + inner): t for name, t in found.items()}
    return users


def diagnose_mismatch(error: BaseException) -> Diagnosis | None:
    target = of_traceback(error.__traceback__)
    if (user := users_location(target.stack)) is None:
        return None
    position = next(
        at
        for at in reversed(target.positions)
        if at.owner is not Owner.TORCH and at.location == user
    )
    sides: dict[torch.device, list[str]] = defaultdict(list)
    with plain_torch():
        for name, tensor in _operands(target.positions, position).items():
            sides[tensor.device].append(name)
        census = Counter(tensor.device for tensor in _placed(position.variables.items()).values())
    rows: list[Row] = [Row(str(device), listed(names)) for device, names in sides.items()]
    headline, misplaced, hint = "tensors on different devices meet in one operator", None, None
    home = max(sides, key=lambda device: (device.type != "cpu", census[device]), default=None)
    if len(sides) > 1 and home:
        stray = min((device for device in sides if device != home), key=census.__getitem__)
        misplaced = sides[stray][0]
        headline = f"{misplaced} is on {stray}, but {sides[home][0]} is on {home}"
        hint = (
            f"probably misplaced: {listed(sides[stray], 3)}; create it on {home}, or move it there"
        )
        rows.append(Row("help", hint))
    else:
        rows.append(
            Row(
                "note",
                f"not both sides have a name here; torch said: {one_line(message_of(error))}",
            )
        )
    facts = Facts(
        kind="device-mismatch",
        device=str(home) if home and home.type != "cpu" else None,
        stack=target.stack,
        user=user,
        surfaced=user,
        operand=misplaced,
        hint=hint,
    )
    return Diagnosis(headline, facts, [str(user), *quoted(user)], rows)
