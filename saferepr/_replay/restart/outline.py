"""The statements that lead to a location within its frame, as a straight line of steps."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from saferepr._base.source_code import covers, parse

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
NO_STATEMENTS = ("<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


@dataclass(frozen=True)
class Step:
    statement: ast.stmt
    withs: tuple[ast.With, ...]  # These blocks lie around it, the outermost first.


@dataclass
class Outline:
    function: Function | None  # There is none at module level.
    class_name: str | None
    steps: list[Step] = field(default_factory=list)  # The last one holds the location.
    # This is the whole last step, and what follows it.
    rest: list[ast.stmt] = field(default_factory=list)


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """`node` and all below it, without the insides of the functions and classes that it defines."""
    yield node
    if not isinstance(node, SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from own_nodes(child)


def outline_of(
    source: str, name: str, first_line: int, line: int, column: int | None
) -> Outline | None:
    """None if the frame has no statements of its own, as in a comprehension, or no source."""
    tree = parse(source)
    if tree is None:
        return None
    if name == "<module>":
        outline, body = Outline(None, None), tree.body
    else:
        found = [
            (function, class_name)
            for function, class_name in _functions(tree, None)
            if _identity(function) == (name, first_line) and holds(function, line, column)
        ]
        if not found or (len(found) > 1 and column is None):
            return None
        outline = Outline(*found[-1])
        code = found[-1][0].body
        body = code if isinstance(code, list) else [ast.copy_location(ast.Return(code), code)]
    return outline if _descend(outline, body, (), line, column) else None


def _functions(node: ast.AST, class_name: str | None) -> Iterator[tuple[Function, str | None]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Function):
            yield child, class_name
        yield from _functions(child, child.name if isinstance(child, ast.ClassDef) else class_name)


def _identity(function: Function) -> tuple[str, int]:
    if isinstance(function, ast.Lambda):
        return "<lambda>", function.lineno
    return function.name, min([function.lineno, *(d.lineno for d in function.decorator_list)])


def holds(node: ast.stmt | ast.expr, line: int, column: int | None) -> bool:
    if column is None or not covers(node, line):
        return covers(node, line)
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    return start <= (line, column) < end


def _descend(
    outline: Outline,
    body: list[ast.stmt],
    withs: tuple[ast.With, ...],
    line: int,
    column: int | None,
) -> bool:
    places = [n for n, statement in enumerate(body) if holds(statement, line, column)]
    if not places:
        return False
    statement = body[places[-1]]
    for earlier in body[: places[-1]]:
        outline.steps.append(Step(earlier, withs))
        if any(isinstance(n, (ast.Yield, ast.YieldFrom, ast.Await)) for n in own_nodes(earlier)):
            outline.steps.clear()  # Other code has run since.
    for block, follows_on in _blocks(statement):
        if any(holds(inner, line, column) for inner in block):
            if not follows_on:
                outline.steps.clear()
            inner_withs = (*withs, statement) if isinstance(statement, ast.With) else withs
            return _descend(outline, block, inner_withs, line, column)
    outline.steps.append(Step(_header(statement), withs))
    outline.rest = body[places[-1] :]
    return True


def _blocks(statement: ast.stmt) -> Iterator[tuple[list[ast.stmt], bool]]:
    """Each block, and whether nothing can have changed between the statements above and it."""
    if isinstance(statement, SCOPES):
        return
    if isinstance(statement, ast.If):
        binds = any(isinstance(node, ast.NamedExpr) for node in ast.walk(statement.test))
        yield from ((statement.body, not binds), (statement.orelse, not binds))
        return
    yield getattr(statement, "body", []), not isinstance(statement, (*_LOOPS, ast.AsyncWith))
    for clause in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield clause.body, False
    yield from ((getattr(statement, name, []), False) for name in ("orelse", "finalbody"))


def _header(statement: ast.stmt) -> ast.stmt:
    """Of a compound statement whose blocks have not been entered, only the header has run."""
    if isinstance(statement, ast.With):
        nothing: ast.stmt = ast.copy_location(ast.Pass(), statement)
        return ast.copy_location(ast.With(statement.items, [nothing]), statement)
    if isinstance(statement, (ast.If, ast.While)):
        return ast.copy_location(ast.Expr(statement.test), statement.test)
    if isinstance(statement, (ast.For, ast.AsyncFor)):
        return ast.copy_location(ast.Expr(statement.iter), statement.iter)
    if isinstance(statement, ast.Match):
        return ast.copy_location(ast.Expr(statement.subject), statement.subject)
    return statement
