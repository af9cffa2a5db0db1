"""Compiles steps into code that has the user's file, lines and function name."""

from __future__ import annotations

import ast
import copy
import inspect
import itertools
import keyword
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from saferepr._base.places import Location, Place
from saferepr._replay.restart.outline import Outline, Step, own_nodes
from saferepr._replay.restart.pauses import PAUSE, add_pauses, statement_at

_FAR_BELOW = 1_000_000  # No line there can have a breakpoint.


class _ExplicitSuper(ast.NodeTransformer):
    def __init__(self, instance: str) -> None:
        self.instance = instance

    def visit_Call(self, call: ast.Call) -> ast.AST:
        self.generic_visit(call)
        if getattr(call.func, "id", None) == "super" and not call.args:
            call.args = [ast.Name(name, ast.Load()) for name in ("__class__", self.instance)]
        return call


def instance_name(outline: Outline) -> str | None:
    """The `self` that a bare `super()` in this function stands for."""
    arguments = outline.function.args if outline.function and outline.class_name else None
    positional = [*arguments.posonlyargs, *arguments.args] if arguments else []
    return positional[0].arg if positional else None


def _nested(steps: list[Step], depth: int = 0) -> list[ast.stmt]:
    """The steps' statements, inside their `with` blocks."""
    body: list[ast.stmt] = []
    for blocks, group in itertools.groupby(steps, lambda step: step.withs[depth : depth + 1]):
        if blocks:
            inside = ast.With(blocks[0].items, _nested([*group], depth + 1))
            body.append(ast.copy_location(inside, blocks[0]))
        else:
            body += [step.statement for step in group]
    return body


def _body(outline: Outline, inclusive: bool, goes_on: bool) -> list[ast.stmt]:
    *steps, last = outline.steps
    nothing = statement_at(last.statement.lineno, "pass")
    steps += outline.rest if goes_on else [last if inclusive else Step(nothing, last.withs)]
    return copy.deepcopy(
        _nested([s for s in steps if not isinstance(s.statement, (ast.Nonlocal, ast.Global))])
    )


def _able_to_break(body: list[ast.stmt]) -> list[ast.stmt]:
    """`body`, in a loop of one round if it has a `break` or a `continue`."""
    if any(
        isinstance(n, (ast.Break, ast.Continue)) for statement in body for n in own_nodes(statement)
    ):
        once = statement_at(body[0].lineno, "for __once__ in (0,): pass")
        once.body = body
        return [once]
    return body


def compile_steps(
    outline: Outline,
    file: str,
    names: Iterable[str],
    inclusive: bool,
    pauses: list[Location],
    goes_on: bool,
) -> types.CodeType:
    """The code of the steps, and with `goes_on` of the rest. A function takes `names`."""
    body, function = _body(outline, inclusive, goes_on), outline.function
    add_pauses(body, file, pauses)
    body = _able_to_break(body)
    if function is None:
        return _compile(body, file)
    if instance := instance_name(outline):
        body = [_ExplicitSuper(instance).visit(statement) for statement in body]
    own = function.body if isinstance(function.body, list) else []
    declared = [n for statement in own for n in own_nodes(statement) if isinstance(n, ast.Global)]
    kind = "async def" if isinstance(function, ast.AsyncFunctionDef) else "def"
    definition = statement_at(function.lineno, f"{kind} replayed({', '.join(names)}): pass")
    definition.body = [*declared, *body]
    # Inside a class of the same name, private names are mangled as they were.
    holder = statement_at(function.lineno, f"class {outline.class_name or '_'}: pass")
    holder.body = [definition]
    return _named(_inner(_inner(_compile([holder], file))), getattr(function, "name", "<lambda>"))


def calling_at(
    location: Place,
    variables: Mapping[str, object],
    call: Callable[[Mapping[str, Any]], object],
    pause: Callable[[int], None] | None = None,
    namespace: Mapping[str, object] | None = None,
) -> Callable[[], None]:
    """Runs a frame at `location` that has `variables`, and gives them to `call`."""
    named = {n: v for n, v in variables.items() if n.isidentifier() and not keyword.iskeyword(n)}
    line, file = max(1, location["line"]), location["file"]
    definition = statement_at(line, f"def replayed({', '.join(named)}): __call__(__variables__())")
    if pause:
        definition.body.insert(0, statement_at(line + _FAR_BELOW, f"{PAUSE}({line})"))
    code = _named(_inner(_compile([definition], file)), location["function"])
    own = {
        "__call__": lambda now: call({**variables, **now}),
        "__variables__": locals,
        PAUSE: pause,
    }
    return runner(code, {**(namespace or {}), **own}, named.values())


def _compile(body: list[ast.stmt], file: str) -> types.CodeType:
    module = ast.fix_missing_locations(ast.Module(body, []))
    return compile(module, file, "exec", dont_inherit=True)


def _inner(code: types.CodeType) -> types.CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, types.CodeType))


def _named(code: types.CodeType, name: str) -> types.CodeType:
    qualified: dict[str, Any] = {"co_qualname": name} if hasattr(code, "co_qualname") else {}
    return code.replace(co_name=name, **qualified)


def runner(
    code: types.CodeType, namespace: dict[str, object], values: Iterable[object]
) -> Callable[[], None]:
    def replay() -> None:
        if not code.co_flags & inspect.CO_OPTIMIZED:
            exec(code, namespace)
            return
        result = types.FunctionType(code, namespace)(*values)
        # A context manager would be one more place for a debugger to step to.
        try:
            if code.co_flags & inspect.CO_ASYNC_GENERATOR:
                result.asend(None).send(None)
            elif code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
                result.send(None)
        except (StopIteration, StopAsyncIteration):
            return

    return replay
