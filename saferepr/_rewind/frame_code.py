"""Compiles steps into code that has the user's file, lines and function name."""

from __future__ import annotations

import ast
import copy
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from saferepr._places import Place
from saferepr._rewind.outline import Outline, Step, own_nodes

PAUSE = "__saferepr_pause__"  # The code calls this global where it should stop.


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


def _at(line: int, source: str) -> Any:
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        if isinstance(node, (ast.stmt, ast.expr, ast.arg)):
            node.lineno = node.end_lineno = line
            node.col_offset = node.end_col_offset = 0
    return statement


def _nested(steps: list[Step], depth: int = 0) -> list[ast.stmt]:
    """The steps inside their `with` blocks, of which each holds all the steps from its first on."""
    outside = [step.statement for step in steps if len(step.withs) == depth]
    inside = [step for step in steps if len(step.withs) > depth]
    if not inside:
        return outside
    block = inside[0].withs[depth]
    return [*outside, ast.copy_location(ast.With(block.items, _nested(inside, depth + 1)), block)]


def _body(outline: Outline, cut: int, inclusive: bool, pause: bool) -> list[ast.stmt]:
    *steps, last = outline.steps[cut:]
    line = last.statement.lineno
    if pause:
        # The pause is on another line, so that a debugger sees the next one begin.
        ending = [_at(line - 1 or line + 1, f"{PAUSE}()"), *outline.rest]
    else:
        ending = [last.statement if inclusive else _at(line, "pass")]
    steps += [Step(statement, last.withs) for statement in ending]
    body = copy.deepcopy(
        _nested([s for s in steps if not isinstance(s.statement, (ast.Nonlocal, ast.Global))])
    )
    if any(
        isinstance(n, (ast.Break, ast.Continue)) for statement in body for n in own_nodes(statement)
    ):
        once = _at(body[0].lineno, "for __once__ in (0,): pass")
        once.body = body
        return [once]
    return body


def compile_steps(
    outline: Outline, file: str, cut: int, names: Iterable[str], inclusive: bool, pause: bool
) -> types.CodeType:
    """For a function, `names` become its parameters."""
    body, function = _body(outline, cut, inclusive, pause), outline.function
    if function is None:
        return _compile(body, file)
    if instance := instance_name(outline):
        body = [_ExplicitSuper(instance).visit(statement) for statement in body]
    own = function.body if isinstance(function.body, list) else []
    declared = [n for statement in own for n in own_nodes(statement) if isinstance(n, ast.Global)]
    kind = "async def" if isinstance(function, ast.AsyncFunctionDef) else "def"
    definition = _at(function.lineno, f"{kind} replayed({', '.join(names)}): pass")
    definition.body = [*declared, *body]
    # Inside a class of the same name, private names are mangled as they were.
    holder = _at(function.lineno, f"class {outline.class_name or '_'}: pass")
    holder.body = [definition]
    return _named(_inner(_inner(_compile([holder], file))), getattr(function, "name", "<lambda>"))


def compile_call(location: Place, names: Iterable[str]) -> types.CodeType:
    """A frame at `location` that has `names` as variables and calls its last parameter."""
    parameters = ", ".join([*names, "__call__"])
    definition = _at(max(1, location["line"]), f"def replayed({parameters}): return __call__()")
    return _named(_inner(_compile([definition], location["file"])), location["function"])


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
    def replay() -> Iterator[None]:
        """A generator, whose finished frame has no caller: a debugger's stack ends there."""
        yield from ()
        if not code.co_flags & inspect.CO_OPTIMIZED:
            exec(code, namespace)
            return
        result = types.FunctionType(code, namespace)(*values)
        with suppress(StopIteration, StopAsyncIteration):
            if code.co_flags & inspect.CO_ASYNC_GENERATOR:
                result.asend(None).send(None)
            elif code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
                result.send(None)

    return lambda: next(replay(), None)
