"""Which statements may have given a variable the value that it has at another statement."""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from saferepr._base.source_code import (
    LOOPS,
    SCOPES,
    Trail,
    blocks_of,
    heads_of,
    loops_in,
    name_called,
    root_of,
)

_MUTATORS = ("append", "extend", "insert", "update")


@dataclass(frozen=True)
class Binding:
    trail: Trail  # It ends in the statement that binds.
    target: ast.expr  # This is the variable, or the part of it that is written in place.
    is_in_place: bool
    is_carried: bool = False  # It may have been made in an earlier turn of a loop.

    @property
    def statement(self) -> Any:
        return self.trail[-1]


@dataclass(frozen=True)
class Reaching:
    bindings: list[Binding]
    may_be_from_entry: bool  # The value may be older than the function's first statement.


def reaching(name: str, trail: Trail) -> Reaching:
    """The bindings of `name` that may be in force when the trail's last statement begins."""
    found: list[Binding] = []
    carried: list[Binding] = []
    for depth in range(len(trail) - 1, 0, -1):
        outer, parent = trail[:depth], trail[depth - 1]
        block = next(block for block in blocks_of(parent) if trail[depth] in block)
        place = block.index(trail[depth])
        for earlier in reversed(block[:place]):
            found += bindings_within(name, (*outer, earlier))
            if _surely_binds(name, earlier):
                return Reaching(found + carried, False)
        if block is not getattr(
            parent, "body", None
        ):  # A handler or a loop's `else` comes after the body.
            before = [] if isinstance(parent, (ast.If, ast.Match)) else parent.body
            found += [b for each in before for b in bindings_within(name, (*outer, each))]
        elif depth > 1 and (own := [b for b in _own_bindings(parent) if b[0] == name]):
            found += [Binding(outer, target, in_place) for _, target, in_place in own]
            return Reaching(found + carried, False)
        elif isinstance(parent, LOOPS):
            later = (b for each in block[place:] for b in bindings_within(name, (*outer, each)))
            # What this turn may have skipped, an earlier one may have bound.
            carried += [replace(each, is_carried=True) for each in (*found, *later)]
            found = []
    return Reaching(found + carried, True)


def bindings_within(name: str, trail: Trail) -> list[Binding]:
    """Every binding of `name` by the trail's last statement, or by one that lies in it."""
    inside = _bindings_by_name(trail[-1]).get(name, [])
    return [replace(each, trail=(*trail[:-1], *each.trail)) for each in inside]


def names_bound_in(statement: ast.stmt) -> list[str]:
    return list(_bindings_by_name(statement))


def innermost_loop(binding: Binding) -> ast.stmt | None:
    """The loop that makes the binding anew in each of its turns."""
    loops = [binding.statement] if isinstance(binding.statement, LOOPS) else loops_in(binding.trail)
    return loops[-1] if loops else None


@functools.lru_cache(maxsize=8192)
def _bindings_by_name(statement: ast.stmt) -> dict[str, list[Binding]]:
    found = defaultdict(list)
    for name, target, is_in_place in _own_bindings(statement):
        found[name].append(Binding((statement,), target, is_in_place))
    for block in [] if isinstance(statement, SCOPES) else blocks_of(statement):
        for name, inner in (pair for each in block for pair in _bindings_by_name(each).items()):
            found[name] += [replace(each, trail=(statement, *each.trail)) for each in inner]
    return dict(found)


def _own_bindings(statement: ast.stmt) -> Iterator[tuple[str, ast.expr, bool]]:
    pending: list[ast.AST] = [*heads_of(statement)]
    while pending:
        node: Any = pending.pop(0)
        if isinstance(getattr(node, "ctx", None), ast.Store) and (name := root_of(node)):
            is_whole = isinstance(node, ast.Name) and not isinstance(statement, ast.AugAssign)
            yield name, node, not is_whole
        elif _is_method_in_place(node) and (name := root_of(node.func.value)):
            yield name, node.func.value, True
        if not isinstance(node, (ast.comprehension, ast.Lambda)):  # These have their own variables.
            pending += ast.iter_child_nodes(node)


def _is_method_in_place(node: Any) -> bool:
    called = name_called(node)
    writes = called in _MUTATORS or (called.endswith("_") and not called.endswith("__"))
    return writes and isinstance(node.func, ast.Attribute)


def _surely_binds(name: str, statement: ast.stmt) -> bool:
    if name not in _bindings_by_name(statement):
        return False
    if isinstance(statement, ast.If):
        branches = (statement.body, statement.orelse)
        return all(any(_surely_binds(name, each) for each in branch) for branch in branches)
    if isinstance(statement, (ast.With, ast.AsyncWith)):
        return any(_surely_binds(name, each) for each in statement.body)
    own = (bound for bound, _, is_in_place in _own_bindings(statement) if not is_in_place)
    return isinstance(statement, (ast.Assign, ast.AnnAssign)) and name in own
