"""The guard's check: apply a rule before the launch, at the price of one synchronisation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from saferepr._base.interrupts import ignoring, ours
from saferepr._watch.operators.requirements import Breach, Requirement, first_breach
from saferepr._watch.operators.table import Operator
from saferepr._watch.recorder.call import Call, CallNoter, Launch
from saferepr._watch.recorder.interface import Guard

_SMALL = 1 << 16  # Up to this many elements are quicker to fetch than to check with kernels.


def _find_breach(requirements: list[Requirement]) -> Breach | None:
    remote = [each for each in requirements if not each.tensor.is_cpu]
    if len(remote) > 1 or any(each.tensor.numel() > _SMALL for each in remote):
        flags = [each.bad(each.tensor).any().to(remote[0].tensor.device) for each in remote]
        if not torch.stack(flags).any():
            requirements = [each for each in requirements if each.tensor.is_cpu]
    return first_breach(requirements)


def _refusal_by_torch(launch: Launch) -> Exception | None:
    """The error that torch raises before any launch, as for shapes that do not fit.

    It comes from a trial with harmless values for the bad ones, which writes only to copies.
    """
    operator = launch.operator
    with ignoring(torch.cuda.OutOfMemoryError), torch.no_grad():
        if (trial := _with_harmless_values(operator, launch.arguments)) is None:
            return None
        try:
            with torch.random.fork_rng(
                [launch.device.name.index], launch.device.name.type == "cuda"
            ):
                operator.overload(**trial)
        except ours(RuntimeError, IndexError, ValueError) as error:
            if not isinstance(error, torch.cuda.OutOfMemoryError):
                return error.with_traceback(None)
    return None


def _with_harmless_values(operator: Operator, arguments: dict[str, Any]) -> dict[str, Any] | None:
    checked = {id(each.tensor) for each in operator.requirements(arguments)}

    def stand_in(name: str, value: Any, filling: int) -> object:
        if isinstance(value, list):
            return [stand_in(name, item, filling) for item in value]
        if id(value) in checked:
            return torch.full_like(value, filling)
        if isinstance(value, torch.Generator):
            return value.clone_state()
        return value.clone() if name in operator.written else value

    for filling in (0, 1):
        trial = {name: stand_in(name, value, filling) for name, value in arguments.items()}
        if not _find_breach(operator.requirements(trial)):
            return trial
    return None


def guard_with(build_error: Callable[[Call, Breach], Exception]) -> Guard:
    noter = CallNoter(holding=True)

    def guard(launch: Launch) -> Exception | None:
        if launch.device.is_capturing():
            return None
        try:
            breach = _find_breach(launch.operator.requirements(launch.arguments))
        except ours(RuntimeError):
            return None  # It is dead already, or out of memory, and the launch says so itself.
        if breach is None:
            return None
        return _refusal_by_torch(launch) or build_error(noter.note(launch), breach)

    return guard
