"""What the source around a location says: its statement, its loops and the names that it reads."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import threading
import warnings
from collections.abc import Iterator

from saferepr._base.interrupts import ours
from saferepr._base.places import Location
from saferepr._base.state import session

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
    return "".join(linecache.getlines(file))


def covers(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line + 1) <= line <= (getattr(node, "end_lineno", 0) or 0)


def _statements_around(location: Location) -> list[ast.stmt]:
    """Outermost first."""
    tree = parse(source_of(location.file))
    nodes = ast.walk(tree) if tree else ()
    return [node for node in nodes if isinstance(node, ast.stmt) and covers(node, location.line)]


def _loops_around(location: Location) -> list[ast.stmt]:
    return [node for node in _statements_around(location) if isinstance(node, (ast.For, ast.While))]


def is_in_training_loop(location: Location) -> bool:
    """Whether a loop around it draws batches or steps an optimizer."""
    return any(_TRAINING.search(ast.unparse(loop)) for loop in _loops_around(location)[:1])


def loop_variables(location: Location) -> list[str]:
    targets = [node.target for node in _statements_around(location) if isinstance(node, ast.For)]
    return [
        node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)
    ]


def counted_in_loops(location: Location) -> list[str]:
    """The names that a loop around it raises by one."""
    steps = (
        node
        for loop in _loops_around(location)[:1]
        for node in ast.walk(loop)
        if isinstance(node, ast.AugAssign)
    )
    return [
        name for step in steps if (name := ast.unparse(step).removesuffix(" += 1")).isidentifier()
    ]


def expression_at(location: Location) -> ast.AST | None:
    """The expression that was running, or its statement where Python does not record columns."""
    if not (statements := _statements_around(location)):
        return None
    statement = statements[-1]
    if location.columns:
        start, end = location.columns
        for node in ast.walk(statement):
            if isinstance(node, ast.expr) and (node.lineno, node.col_offset) == (
                location.line,
                start,
            ):
                on_one_line = node.end_lineno == node.lineno
                if end == (node.end_col_offset if on_one_line else None):
                    is_store = isinstance(getattr(node, "ctx", None), ast.Store)
                    return statement if is_store else node
    for header in ("test", "iter"):
        statement = getattr(statement, header, statement)
    return statement


def paths_in(node: ast.AST | None) -> Iterator[ast.expr]:
    """Each name that is read, with as many attributes and constant keys as follow it."""
    if isinstance(node, ast.expr) and _is_path(node):
        if not (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)):
            yield node
    elif node is not None:
        for child in ast.iter_child_nodes(node):
            yield from paths_in(child)


def _is_path(node: ast.expr) -> bool:
    if isinstance(node, ast.Attribute):
        return _is_path(node.value)
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and _is_path(node.value)
    return isinstance(node, ast.Name)
