"""The diagnosis of a known culprit."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from saferepr._base.contain import contained
from saferepr._base.errors import BadOperandError
from saferepr._base.places import Location, users_location
from saferepr._base.views import plain_torch
from saferepr._inspect.diagnosis.diagnosis import Diagnosis, Facts, Row, headline_of, json_number
from saferepr._inspect.diagnosis.finding.guilty_variable import GuiltyVariable, guilty_variable
from saferepr._inspect.diagnosis.finding.kernel_fault import kernel_name
from saferepr._inspect.diagnosis.finding.records import find_records
from saferepr._inspect.diagnosis.finding.suspects import Present, Suspect, suspects_by_frame
from saferepr._inspect.diagnosis.names import named_at
from saferepr._inspect.diagnosis.wording import rows as wording
from saferepr._inspect.diagnosis.wording.case import Case
from saferepr._inspect.diagnosis.wording.hints import hint_for
from saferepr._inspect.display.line import view_line
from saferepr._inspect.evidence.culprit import Culprit
from saferepr._inspect.evidence.recall import ModuleCall, Scope, module_calls_of, scopes_of
from saferepr._watch.batches.collating import RECORDS
from saferepr._watch.operators.requirements import Breach
from saferepr._watch.recorder.call import Call

_MOST_TENSORS = 3
_TABLES = (torch.nn.Embedding, torch.nn.EmbeddingBag)


def build_error(call: Call, breach: Breach) -> BadOperandError:
    """What the guard raises."""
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
    rows = [Row("module", title)] if title and not is_table and title != function else []
    variable = records = hint = None
    frames: list[tuple[Scope | None, list[Suspect]]] = []
    with contained("the report's variables"), plain_torch():
        frames = list(suspects_by_frame(scopes, modules, present))
        found = guilty_variable(breach, [suspects for _, suspects in frames])
        rows += wording.value_rows(breach, found)
        variable = found
        rows += [] if found or prevented else _sources_of_operand(frames)
    with contained(RECORDS), plain_torch():
        records = find_records(breach, variable, frames)
        rows += [wording.record_row(records, scopes)] if records else []
    with contained("hints"), plain_torch():
        case = Case(
            operator=operator,
            function=function,
            breach=breach,
            names=_names_of_table_and_index(module, variable, scopes),
            callers=[at.function for at in stack],
            is_recomputed=call.backward and call.stack.in_checkpoint,
            has_record=bool(records and not records.is_whole_batch),
            surroundings=_surroundings(scopes, modules),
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
        variable={"name": variable.suspect.name, "position": variable.position}
        if variable
        else None,
        records=records.indices if records else None,
        counters=wording.counters_in(scopes) or None,
        kernel=kernel_name(culprit.graph) if culprit.graph else None,
    )
    headline = breach.headline(title if title and is_table else function)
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


def _names_of_table_and_index(
    module: str | None, variable: GuiltyVariable | None, scopes: list[Scope]
) -> list[str]:
    on_the_line = [*named_at(scopes[-1].location, scopes[-1].variables)] if scopes else []
    return [
        (module or "").rpartition(".")[2],
        variable.suspect.name if variable else "",
        *on_the_line,
    ]


def _surroundings(scopes: list[Scope], modules: list[ModuleCall]) -> Iterator[tuple[str, object]]:
    """The modules that the culprit's frames can see."""
    for scope in reversed(scopes):
        namespace = scope.globals or {}
        named = {name: namespace[name] for name in scope.code.co_names if name in namespace}
        for name, value in {**named, **scope.variables}.items():
            if issubclass(type(value), torch.nn.Module):
                yield name, value
    yield from ((type(call.module).__name__, call.module) for call in modules)


def _sources_of_operand(frames: list[tuple[Scope | None, list[Suspect]]]) -> list[Row]:
    """Where no variable holds the bad value, the nearest line's tensors may have led to it."""
    named = ([each for each in suspects if each.is_on_the_line] for _, suspects in frames)
    shown = [each for each in next(filter(None, named), []) if each.view.device.type != "cpu"]
    return [Row("then", f"{each.name} = {view_line(each.view)}") for each in shown[:_MOST_TENSORS]]
