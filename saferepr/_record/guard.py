"""The guard's check: apply a rule before the launch, at the price of one synchronisation."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from saferepr._interrupts import ours
from saferepr._record.call import Call, CallNoter, Launch
from saferepr._record.requirements import Breach, Requirement
from saferepr._record.saferepr_wrappers import Guard

_SMALL = 1 << 16  # elements that are quicker to fetch than to check with kernels


def first_breach(requirements: Iterable[Requirement]) -> Breach | None:
    """For requirements on live tensors."""
    breaches = (each.breach(each.tensor.detach().cpu()) for each in requirements)
    return next(filter(None, breaches), None)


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
