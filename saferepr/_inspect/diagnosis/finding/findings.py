"""What can be shown about a culprit's bad value. A part that fails leaves the others standing."""

from __future__ import annotations

import ast
import math
from dataclasses import dataclass, field, replace

import torch

from saferepr._base.contain import contained
from saferepr._base.private_names import RECORDS
from saferepr._base.source_code import paths_in
from saferepr._base.views import View, plain_torch
from saferepr._inspect.diagnosis.finding.guilty_variable import GuiltyVariable, guilty_variable
from saferepr._inspect.diagnosis.finding.suspects import Suspect, suspects_by_frame
from saferepr._inspect.diagnosis.finding.weights import BadWeight, Weights, inspect_weights
from saferepr._inspect.diagnosis.flow.lineage import Lineage
from saferepr._inspect.diagnosis.flow.operands import Operands, lineage_of_operand, operands_at
from saferepr._inspect.diagnosis.names import Frames, named_at, tensors_named
from saferepr._inspect.diagnosis.records.naming import Name, name_of
from saferepr._inspect.diagnosis.records.tracing import Records, Tracer
from saferepr._inspect.diagnosis.wording.index_hints import NAN_AS_INTEGER
from saferepr._inspect.evidence.culprit import Culprit
from saferepr._inspect.evidence.recall import ModuleCall, arguments_of
from saferepr._watch.operators.requirements import Breach
from saferepr._watch.recorder.call import Call

# In these operators an index picks no element of an argument.
_WITHOUT_INDEXED = ("nll_loss", "multi_margin_loss", "max_unpool2d", "max_unpool3d")


@dataclass
class Findings:
    operands: Operands = field(default_factory=Operands)
    suspects: list[list[Suspect]] = field(default_factory=list)
    variable: GuiltyVariable | None = None
    indexed: View | None = None
    indexed_name: str | None = None
    bad_weight: BadWeight | None = None
    records: Records | None = None
    dataset: Name | None = None


def findings_about(culprit: Culprit, frames: Frames, modules: list[ModuleCall]) -> Findings:
    found, breach, lineage, weights = Findings(), culprit.breach, None, Weights()
    requirement, operator = breach.requirement, culprit.call.operator.rule.name
    with contained("reading the source"):
        found.operands = operands_at(frames, culprit.call, requirement.operand, modules)
        lineage = lineage_of_operand(frames, found.operands, modules, requirement.is_index)
    with contained("the report's variables"), plain_torch():
        found.suspects = list(suspects_by_frame(frames, modules))
        found.variable = guilty_variable(
            breach, found.suspects, lambda each: _may_be_read(each, found.operands, frames)
        )
        if requirement.is_index and operator not in _WITHOUT_INDEXED:
            found.indexed = indexed = _indexed_tensor(culprit.call)
            found.indexed_name = (
                _name_of(indexed, found.operands, frames, modules) if indexed else None
            )
    with contained(RECORDS.title), plain_torch():
        tracer = Tracer(frames, [each for frame in found.suspects for each in frame], lineage)
        found.records = tracer.holding(breach, found.variable)
    if not found.records:  # A bad value that was in the batch owes nothing to the weights.
        with contained("the check of the weights"), plain_torch():
            weights = _weights_behind(breach, frames, modules, lineage)
            found.bad_weight = weights.bad
    with contained(RECORDS.title), plain_torch():
        found.records = found.records or (tracer.computed_from() if weights.are_sound else None)
        found.dataset = name_of(found.records.batch.dataset, frames) if found.records else None
    return found


def _weights_behind(
    breach: Breach, frames: Frames, modules: list[ModuleCall], lineage: Lineage | None
) -> Weights:
    """The state of the weights, which are read only for a value that they could explain."""
    if math.isfinite(breach.value) and breach.value not in NAN_AS_INTEGER:
        return Weights(are_sound=True)
    return inspect_weights(frames, modules, lineage.modules if lineage else [])


def _may_be_read(suspect: Suspect, operands: Operands, frames: Frames) -> bool:
    """Whether the operand's expression can have read the suspect. Equal values do not show that."""
    if operands.bad is None or suspect.depth != len(frames.scopes) - 1 or suspect.is_argument:
        return True
    paths = [ast.unparse(path) for path in paths_in(operands.bad)]
    return any(suspect.name.startswith(path) or path.startswith(suspect.name) for path in paths)


def _indexed_tensor(call: Call) -> View | None:
    arguments = arguments_of(call)
    return _view_of(arguments.get("weight", arguments.get("self")))


def _view_of(value: object) -> View | None:
    if isinstance(value, torch.Tensor):
        return View.of_noted(value)
    return value if isinstance(value, View) else None


def _name_of(
    indexed: View, operands: Operands, frames: Frames, modules: list[ModuleCall]
) -> str | None:
    """The indexed tensor as the user's line spells or names it, or else as a library's does."""
    text = ast.unparse(operands.indexed) if operands.indexed and operands.is_whole else None
    is_users_text = text and frames.user == len(frames.scopes) - 1
    if frames.scopes and indexed.address and not is_users_text:
        named = named_at(frames.scopes[frames.user].location, frames.variables(frames.user))
        for name, tensor in tensors_named(named, modules[-1].module if modules else None):
            view = _view_of(tensor)
            if view and replace(view, requires_grad=indexed.requires_grad) == indexed:
                return name
    if operands.indexed and not operands.is_whole:
        return f"a view of {ast.unparse(operands.indexed)}"
    return text
