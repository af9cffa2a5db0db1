"""What a checkpoint cannot make right, in words."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from saferepr._base.text import listed
from saferepr._inspect.checkpoint.holdings import Holdings
from saferepr._inspect.diagnosis.diagnosis import Diagnosis, call_of, facts_of
from saferepr._inspect.diagnosis.finding.counters import counters_in
from saferepr._inspect.evidence.culprit import gather
from saferepr._inspect.evidence.recall import scopes_in
from saferepr._watch.optimizers.journal import OptimizerStep
from saferepr._watch.optimizers.unrun import Unrun


def caveats_of(holdings: Holdings, diagnosis: Diagnosis) -> Iterator[str]:
    counters = facts_of(diagnosis).counters
    for name, optimizer in holdings.optimizers.items():
        unrun = Unrun.of(optimizer)
        if unrun.steps and _is_torn(unrun.steps[0], optimizer=unrun.optimizer, diagnosis=diagnosis):
            yield (
                f"the fault came during a step of {name}, which may be torn: some weights and "
                "their state may have had that step, and others not"
            )
        if unrun.optimizer.state and not (unrun.last_finished or unrun.changes):
            yield f"the steps of {name} went unseen, so its counts may be ahead of the weights"
        if then := _counters_at(unrun.last_finished):
            at = ", ".join(f"{counter} = {value}" for counter, value in then.items())
            if not counters:
                yield f"the counters at the fault are unknown; {name} made its last step with {at}"
            elif not _is_next(then, counters):
                yield (
                    f"{name} made its last step with {at}; gradients accumulated since then are "
                    "not saved"
                )
    if names := [name for name, module in holdings.modules.items() if _keeps_statistics(module)]:
        yield f"the running statistics of {listed(names)} may have seen the bad batch"


def _is_torn(step: OptimizerStep, optimizer: torch.optim.Optimizer, diagnosis: Diagnosis) -> bool:
    if not step.began.is_passed_by_any:
        return False
    # Torch's optimizers run the closure before they change anything, but for L-BFGS.
    is_stock = type(optimizer).step.__module__.startswith("torch.optim")
    closure_is_first = (
        step.has_closure and is_stock and not isinstance(optimizer, torch.optim.LBFGS)
    )
    marks = evidence.culprits_marks if (evidence := gather()) else None
    is_on_its_stream = marks is None or (
        step.began.is_passed and marks.stream in step.began.streams
    )
    return not (closure_is_first and call_of(diagnosis) and is_on_its_stream)


def _counters_at(step: OptimizerStep | None) -> dict[str, int]:
    return counters_in(scopes_in(step.stack)) if step and step.stack else {}


def _is_next(then: dict[str, int], now: dict[str, int]) -> bool:
    """Whether no whole iteration lies between the counters `then` and `now`."""
    return all(now.get(name, 0) in (0, value, value + 1) for name, value in then.items())


def _keeps_statistics(module: torch.nn.Module) -> bool:
    return any(each.training and vars(each).get("track_running_stats") for each in module.modules())
