"""The diagnosis of a known culprit."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from saferepr import _torch
from saferepr._contain import contained
from saferepr._diagnose.diagnosis import Diagnosis, Facts, Row, headline_of, json_number, quoted
from saferepr._diagnose.hints import Case, hint_for
from saferepr._diagnose.names import named_at, tensors_in
from saferepr._diagnose.source_code import loop_variables
from saferepr._errors import BadOperandError
from saferepr._evidence.culprit import Culprit
from saferepr._evidence.recall import ModuleCall, Scope, module_calls_of, plain, scopes_of
from saferepr._places import Location, users_location
from saferepr._recorder.call import Call
from saferepr._recorder.notes import Container
from saferepr._recorder.stack import STEP_NAMES
from saferepr._recorder.views import View, plain_torch
from saferepr._render.describe import describe
from saferepr._render.numbers import dtype_name
from saferepr._rules.requirements import Breach
from saferepr._text import counted

_MOST_CALLERS = 5
_MOST_TENSORS = 3
_TABLES = (torch.nn.Embedding, torch.nn.EmbeddingBag)


def build_error(call: Call, breach: Breach) -> BadOperandError:
    """What the guard raises."""
    diagnosis = diagnose_culprit(Culprit(call, breach), surfaced=None, prevented=True)
    error = BadOperandError(headline_of(diagnosis))
    error.diagnosis = diagnosis
    return error


def diagnose_culprit(
    culprit: Culprit, surfaced: Location | None, prevented: bool = False
) -> Diagnosis:
    call, breach, operator = culprit.call, culprit.breach, culprit.call.operator.rule.name
    scopes, modules = scopes_of(call), module_calls_of(call)
    stack = [scope.location for scope in scopes]
    user = users_location(stack)
    module, title = _module_names(modules)
    hint, then = None, []
    with contained("hints"), plain_torch():
        hint = hint_for(Case(operator, breach, module, _surroundings(scopes, modules)))
    with contained("the report's variables"):
        then = [] if prevented else _batch(scopes, modules, user)
    is_table = bool(modules) and isinstance(modules[-1].module, _TABLES)
    rows = [Row("operand", _operand_text(breach)), *then]
    if title and not is_table:
        rows.insert(0, Row("module", title))
    if call.backward:
        rows.append(
            Row("note", "this happened in backward: was a saved index changed after forward?")
        )
    if culprit.in_graph:
        rows.append(
            Row("note", "it ran inside compiled code; a replay runs that eagerly, line by line")
        )
    if prevented:
        rows.append(Row("note", "the operator was not launched, so the device still works"))
    elif surfaced and surfaced != user:
        rows.append(
            Row("note", f"the error surfaced later, at {surfaced.short}; that line is not at fault")
        )
    rows += [Row("help", hint)] if hint else []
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
    )
    headline = breach.headline(title if title and is_table else operator)
    return Diagnosis(headline, facts, _excerpt(scopes, user), rows, culprit)


def _module_names(modules: list[ModuleCall]) -> tuple[str | None, str | None]:
    """The innermost module's path, and the same behind the outermost's class."""
    if not modules:
        return None, None
    outer, inner = (_torch.without_wrappers(call.module) for call in (modules[0], modules[-1]))
    path = next((name for name, module in outer.named_modules() if module is inner), None)
    if not path:
        return type(inner).__name__, type(inner).__name__
    path = path.replace("_orig_mod.", "")
    return path, f"{type(outer).__name__}.{path}"


def _surroundings(scopes: list[Scope], modules: list[ModuleCall]) -> Iterator[tuple[str, object]]:
    """The modules that the culprit's frames can see."""
    for scope in reversed(scopes):
        namespace = scope.globals or {}
        named = {name: namespace[name] for name in scope.code.co_names if name in namespace}
        for name, value in {**named, **scope.variables}.items():
            if issubclass(type(value), torch.nn.Module):
                yield name, value
    yield from ((type(call.module).__name__, call.module) for call in modules)


def _operand_text(breach: Breach) -> str:
    values = breach.values
    text = f"{breach.requirement.operand}, {dtype_name(values.dtype)}{list(values.shape)}"
    if breach.position is not None:
        text += f": {counted(breach.count, 'bad value')}"
    if breach.position:
        text += f", {'at' if breach.count == 1 else 'the first at'} {breach.position}"
    return f"{text}; allowed {breach.allowed}" if breach.allowed else text


def _steps(scope: Scope) -> str:
    """The loop counters of a frame, as they were at the culprit."""
    names = dict.fromkeys([*loop_variables(scope.location), *STEP_NAMES])
    steps = [f"{n} = {scope.variables[n]}" for n in names if type(scope.variables.get(n)) is int]
    return f", with {', '.join(steps[:4])}" if steps else ""


def _excerpt(scopes: list[Scope], user: Location | None) -> list[str]:
    if user is None:
        return []
    depth = max(n for n, scope in enumerate(scopes) if scope.location is user)
    lines = [f"{user}{_steps(scopes[depth])}", *quoted(user)]
    for scope in scopes[depth + 1 :]:
        if scope is scopes[-1] or _steps(scope):
            lines.append(f"through {scope.location}{_steps(scope)}")
    callers = [s for s in reversed(scopes[:depth]) if s.location.is_users or _steps(s)]
    shown = [s for n, s in enumerate(callers) if n < _MOST_CALLERS or _steps(s)][
        : 2 * _MOST_CALLERS
    ]
    return lines + [f"called from {scope.location}{_steps(scope)}" for scope in shown]


def _batch(scopes: list[Scope], modules: list[ModuleCall], user: Location | None) -> list[Row]:
    """The tensors that the culprit's line names, or else those that the model was given."""
    variables = next((scope.variables for scope in scopes if scope.location is user), {})
    named = named_at(user, variables) if user else {}
    views = _views_in(named)
    if not views and modules:
        given = plain(modules[0].kwargs) if type(modules[0].kwargs) is Container else {}
        views = _views_in({"args": modules[0].args, **given})
    return [Row("then", f"{name} = {describe(view)}") for name, view in views[:_MOST_TENSORS]]


def _views_in(named: dict[str, object]) -> list[tuple[str, View]]:
    roots = [(name, value) for name, value in named.items() if type(value) in (View, Container)]
    return [(n, v) for n, v in tensors_in(roots) if type(v) is View and v.device.type != "cpu"]
