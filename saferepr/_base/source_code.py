"""What the source around a location says: its statement, its loops and the names that it reads."""

from __future__ import annotations

import ast
import functools
import itertools
import re
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from saferepr._base.interrupts import ours
from saferepr._base.places import Location, lines_of
from saferepr._base.state import session

# A trail is a module or a definition, and then statements of which each lies in the one before.
Trail = tuple[Any, ...]

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
LOOPS = (ast.For, ast.AsyncFor, ast.While)

_TRAINING = re.compile(r"\.backward\(|\.step\(|[lL]oader|\bnext\(|\bepoch")


class _Parsing:
    """Python 3.11 can fail when two threads build syntax trees at once."""

    def __init__(self) -> None:
        self.lock = threading.RLock()


@functools.lru_cache(maxsize=16)
def parse(source: str) -> ast.Module | None:
    try:
        with session.part(_Parsing).lock, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The user saw its warnings when Python compiled it.
            return ast.parse(source)
    except ours(SyntaxError, ValueError, RecursionError):
        return None


def source_of(file: str) -> str:
    return "".join(lines_of(file))


def covers(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line + 1) <= line <= (getattr(node, "end_lineno", 0) or 0)


class _Trails:
    """The statements around each place that was asked for, so that a deep stack costs no more."""

    def __init__(self) -> None:
        self.by_file: dict[str, tuple[list[str], dict[object, Trail]]] = {}


def _trail_in_file(location: Location) -> Trail:
    lines, by_file = lines_of(location.file), session.part(_Trails).by_file
    if location.file not in by_file or by_file[location.file][0] is not lines:
        by_file[location.file] = lines, {None: (tree,) if (tree := parse("".join(lines))) else ()}
    known = by_file[location.file][1]
    if (place := (location.line, location.columns)) not in known:
        trail = list(known[None])
        while trail and (inner := _statement_at(location, trail[-1])):
            trail.append(inner)
        known[place] = tuple(trail)
    return known[place]


def _statement_at(location: Location, parent: Any) -> ast.stmt | None:
    found = [each for block in blocks_of(parent) for each in block if covers(each, location.line)]
    if location.columns:  # Several statements may share a line.
        start = location.line, location.columns[0]
        found = [each for each in found if (each.lineno, each.col_offset) <= start]
    return found[-1] if found else None


def blocks_of(node: Any) -> list[list[ast.stmt]]:
    """The lists of statements that lie directly in a statement or a module."""
    clauses = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    blocks = [getattr(node, name, []) for name in ("body", "orelse", "finalbody")]
    return [block for block in (*blocks, *(clause.body for clause in clauses)) if block]


def trail_to(location: Location) -> Trail:
    """The function or module around a location, and then each statement down to its own."""
    trail = _trail_in_file(location)
    starts = [n for n, node in enumerate(trail[:-1]) if isinstance(node, (ast.Module, *SCOPES))]
    return trail[starts[-1] :] if starts else ()


def loops_in(trail: Trail) -> list[Any]:
    """The loops whose bodies hold a trail's last statement, outermost first."""
    pairs = itertools.pairwise(trail)
    return [node for node, inner in pairs if isinstance(node, LOOPS) and inner in node.body]


def is_in_training_loop(location: Location) -> bool:
    """Whether a loop around the location draws batches or steps an optimizer."""
    loops = [node for node in _trail_in_file(location) if isinstance(node, LOOPS)]
    return any(_TRAINING.search(ast.unparse(loop)) for loop in loops[:1])


def lines_of_statement(location: Location) -> range:
    """The lines of the statement at a location. Of a compound one, only its header counts."""
    if not (trail := trail_to(location)):
        return range(location.line, location.line + 1)
    statement, last = trail[-1], location.line
    for part in heads_of(statement) if blocks_of(statement) else [statement]:
        last = max(last, getattr(part, "end_lineno", last))
    return range(statement.lineno, last + 1)


def heads_of(statement: ast.AST) -> list[ast.expr]:
    """The expressions that a statement evaluates or binds, apart from the statements within it."""
    holders = [statement, *getattr(statement, "items", ())]
    return [n for each in holders for n in ast.iter_child_nodes(each) if isinstance(n, ast.expr)]


def expression_at(location: Location) -> ast.AST | None:
    """The expression that was running, or its statement where Python does not record columns."""
    if not (trail := trail_to(location)):
        return None
    statement: ast.AST = trail[-1]
    for node in (node for head in heads_of(statement) for node in ast.walk(head)):
        if isinstance(node, ast.expr) and _is_at(location, node):
            return statement if isinstance(getattr(node, "ctx", None), ast.Store) else node
    for header in ("test", "iter"):
        statement = getattr(statement, header, statement)
    return statement


def _is_at(location: Location, node: ast.expr) -> bool:
    if not location.columns or (node.end_lineno, node.end_col_offset) != location.end:
        return False
    # Python puts a call in a chain of methods at the line of the method's name.
    method = node.func if isinstance(node, ast.Call) else None
    is_chained = isinstance(method, ast.Attribute) and node.lineno < location.line
    if is_chained and method and method.end_lineno == location.line:
        return True
    return (node.lineno, node.col_offset) == (location.line, location.columns[0])


def paths_in(node: ast.AST | None) -> Iterator[ast.expr]:
    """Each name that is read, with as many attributes and constant keys as follow it."""
    if isinstance(node, ast.expr) and is_path(node):
        if not (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)):
            yield node
    elif node is not None:
        for child in ast.iter_child_nodes(node):
            yield from paths_in(child)


def is_path(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return is_path(node.value)
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and is_path(node.value)
    return isinstance(node, ast.Name)


def root_of(node: ast.AST) -> str | None:
    """The variable with which a chain of attributes and subscripts begins."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def name_called(node: ast.AST | None) -> str:
    """The last part of what a call calls, such as `gather` in `torch.gather(...)`, or nothing."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")
