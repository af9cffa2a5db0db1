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
    # This is the whole last step, and all that follows it up to the end of its loop's body.
    rest: list[Step] = field(default_factory=list)


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """`node` and all below it, without the insides of the functions and classes that it defines."""
    yield node
    if not isinstance(node, SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from own_nodes(child)


def outline_of(
    source: str, name: str, first_line: int, line: int, column: int | None
) -> Outline | None:
    """A frame's outline, or None if it has no source, or no statements, as a comprehension has."""
    tree = parse(source)
    if tree is None:
        return None
    if name == "<module>":
        outline, body = Outline(None, None), tree.body
    else:
        found = [
            (function, class_name)
            for function, class_name in _functions(tree, None)
            if identity_of(function) == (name, first_line) and holds(function, line, column)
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


def identity_of(function: Function) -> tuple[str, int]:
    """The name and first line that the function's code has."""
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
    following = [Step(later, withs) for later in body[places[-1] + 1 :]]
    for block, follows_on in _blocks(statement):
        if any(holds(inner, line, column) for inner in block):
            if not follows_on:
                outline.steps.clear()
            inner_withs = (*withs, statement) if isinstance(statement, ast.With) else withs
            if isinstance(statement, _LOOPS) and block is statement.body:
                outline.rest = []
            else:
                closing = [Step(each, withs) for each in _closing(statement, block)]
                outline.rest = [*closing, *following, *outline.rest]
            return _descend(outline, block, inner_withs, line, column)
    outline.steps.append(Step(_header(statement), withs))
    outline.rest = [Step(statement, withs), *following, *outline.rest]
    return True


def _closing(statement: ast.stmt, block: list[ast.stmt]) -> list[ast.stmt]:
    """The clauses of a `try` that run once `block` has ended without an error."""
    if not isinstance(statement, ast.Try) or block is statement.finalbody:
        return []
    return [*(statement.orelse if block is statement.body else []), *statement.finalbody]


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
    """The part of a statement that has run before any of its blocks is entered."""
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
