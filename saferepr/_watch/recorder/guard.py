"""The guard's check: apply a rule before the launch, at the price of one synchronisation."""

from __future__ import annotations

from collections.abc import Callable

import torch

from saferepr._base.interrupts import ours
from saferepr._watch.operators.requirements import Breach, Requirement, first_breach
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


def guard_with(build_error: Callable[[Call, Breach], Exception]) -> Guard:
    noter = CallNoter(holding=True)

    def guard(launch: Launch) -> Exception | None:
        if launch.device.is_capturing():
            return None
        try:
            breach = _find_breach(launch.operator.requirements(launch.arguments))
        except ours(RuntimeError):
            return None  # It is dead already, or out of memory, and the launch says so itself.
        return build_error(noter.note(launch), breach) if breach else None

    return guard
