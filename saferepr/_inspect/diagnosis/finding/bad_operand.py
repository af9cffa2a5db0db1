"""The diagnosis of a known culprit."""

from __future__ import annotations

import ast
import re

import torch

from saferepr._base.contain import contained
from saferepr._base.errors import BadOperandError
from saferepr._base.places import Location, users_location
from saferepr._base.views import plain_torch
from saferepr._inspect.diagnosis.diagnosis import (
    Diagnosis,
    Facts,
    Row,
    VariableDict,
    headline_of,
    json_number,
)
from saferepr._inspect.diagnosis.finding.counters import counters_in
from saferepr._inspect.diagnosis.finding.findings import findings_about
from saferepr._inspect.diagnosis.finding.guilty_variable import GuiltyVariable
from saferepr._inspect.diagnosis.finding.kernel_fault import kernel_name
from saferepr._inspect.diagnosis.finding.suspects import Suspect
from saferepr._inspect.diagnosis.names import Frames, Present
from saferepr._inspect.diagnosis.records.naming import record_row
from saferepr._inspect.diagnosis.wording import rows as wording
from saferepr._inspect.diagnosis.wording.case import Case
from saferepr._inspect.diagnosis.wording.hints import hint_for
from saferepr._inspect.display.line import view_line
from saferepr._inspect.evidence.culprit import Culprit
from saferepr._inspect.evidence.recall import module_calls_of, scopes_of
from saferepr._watch.operators.requirements import Breach
from saferepr._watch.recorder.call import Call

_MOST_TENSORS = 3
_TABLES = (torch.nn.Embedding, torch.nn.EmbeddingBag)


def build_error(call: Call, breach: Breach) -> BadOperandError:
    """The error that the guard raises in place of a launch."""
    diagnosis = diagnose_culprit(Culprit(call, breach), None, {}, prevented=True)
    error = BadOperandError(headline_of(diagnosis))
    error.diagnosis = diagnosis
    return error


def diagnose_culprit(
    culprit: Culprit, surfaced: Location | None, present: Present, prevented: bool = False
) -> Diagnosis:
    call, breach, operator = culprit.call, culprit.breach, culprit.call.operator.rule.name
    scopes, modules = scopes_of(call), module_calls_of(call)
    stack = [scope.location for scope in scopes]
    user = users_location(stack)
    module, title = wording.module_names(modules)
    is_table = bool(modules) and isinstance(modules[-1].module, _TABLES)
    function = wording.function_called(scopes, modules)
    function = function or wording.function_named_on(stack[-1] if stack else None, operator)
    found, hint = findings_about(culprit, Frames(scopes, present), modules), None
    variable, records = found.variable, found.records
    keeps_dimensions = found.operands.keeps_dimensions
    indexed = None if function == "one_hot" else found.indexed
    rows = [Row("module", title)] if title and not is_table and title != function else []
    with contained("the report's variables"), plain_torch():
        rows += wording.value_rows(breach, variable)
        rows += [] if variable or prevented else _sources_of_operand(found.suspects)
        rows += [wording.indexed_row(found.indexed_name, indexed)] if indexed else []
    rows += [record_row(records, found.dataset)] if records else []
    if found.bad_weight and not found.bad_weight.is_upstream:  # Otherwise the hint names it.
        rows.append(Row("note", str(found.bad_weight)))
    with contained("hints"), plain_torch():
        case = Case(
            operator=operator,
            function=function,
            breach=breach,
            operand_words=_words_in(variable.suspect.name if variable else "", found.operands.bad),
            indexed_words=_words_in((module or "").rpartition(".")[2], found.operands.indexed),
            indexed_shape=indexed.shape if indexed and keeps_dimensions else (),
            callers=[at.function for at in stack],
            is_in_library=not (stack and stack[-1].is_users),
            is_recomputed=call.backward and call.stack.in_checkpoint,
            has_record=bool(records and (records.rows or len(records.indices or ()) == 1)),
            bad_weight=found.bad_weight,
        )
        hint = hint_for(case)
    rows += _notes(culprit, user, surfaced, prevented) + ([Row("help", hint)] if hint else [])
    allowed = breach.allowed
    facts = Facts(
        kind="bad-operand",
        device=str(call.device.name),
        operator=operator,
        stack=stack,
        user=user,
        surfaced=user if prevented else surfaced,
        module=module,
        operand=breach.requirement.operand,
        value=json_number(breach.value),
        position=breach.position,
        count=breach.count,
        allowed={"min": allowed.min, "max": allowed.max, "also": allowed.also} if allowed else None,
        hint=hint,
        variable=_as_fact(variable),
        records=records.indices if records else None,
        dataset=found.dataset.expression if found.dataset else None,
        counters=counters_in(scopes) or None,
        kernel=kernel_name(culprit.graph) if culprit.graph else None,
    )
    headline = breach.headline(title if title and is_table else function, keeps_dimensions)
    return Diagnosis(headline, facts, wording.excerpt_of(scopes, user), rows, culprit, variable)


def _notes(
    culprit: Culprit, user: Location | None, surfaced: Location | None, prevented: bool
) -> list[Row]:
    notes = []
    if culprit.call.backward and not culprit.call.stack.in_checkpoint:
        notes.append("this happened in backward: was a saved index changed after forward?")
    if culprit.graph:
        notes.append(
            "it ran in compiled code; the value was computed again from the graph's inputs"
        )
    elif culprit.in_graph:
        notes.append("it ran inside compiled code; a replay runs that eagerly, line by line")
    if prevented:
        notes.append("the operator was not launched, so the device still works")
    rows = [Row("note", note) for note in notes]
    is_later = surfaced and surfaced != user and not prevented
    return [*rows, wording.surfaced_row(surfaced)] if surfaced and is_later else rows


def _as_fact(variable: GuiltyVariable | None) -> VariableDict | None:
    """The key `variable`. The name of a model's argument is no expression of the user's."""
    if variable is None or variable.suspect.is_argument:
        return None
    return {"name": variable.suspect.name, "position": variable.position}


def _words_in(name: str, expression: ast.expr | None) -> set[str]:
    text = f"{name} {ast.unparse(expression) if expression else ''}"
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+", text)}


def _sources_of_operand(frames: list[list[Suspect]]) -> list[Row]:
    """Where no variable holds the bad value, the nearest line's tensors may have led to it."""
    named = ([s for s in each if s.is_on_the_line and s.qualifier is not None] for each in frames)
    shown = [each for each in next(filter(None, named), []) if each.view.device.type != "cpu"]
    return [
        Row("then", f"{each.name}{each.qualifier} = {view_line(each.view)}")
        for each in shown[:_MOST_TENSORS]
    ]
