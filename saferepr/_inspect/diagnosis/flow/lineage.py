"""Follows an expression back through the user's frames, to where its data was drawn."""

from __future__ import annotations

import ast
import inspect
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from saferepr._base.source_code import (
    Trail,
    expression_at,
    is_path,
    name_called,
    paths_in,
    root_of,
    trail_to,
)
from saferepr._base.walking import is_a
from saferepr._inspect.diagnosis.flow.bindings import Binding, reaching
from saferepr._inspect.diagnosis.names import Frames, follow, is_data

_MOST_STEPS = 500
# These methods return their receiver's values, or some of them.
_MOVES = (
    *("to", "cuda", "cpu", "long", "int", "float", "double", "type", "clone", "detach"),
    *("contiguous", "pin_memory", "view", "reshape", "flatten", "squeeze", "unsqueeze"),
    *("t", "transpose", "permute", "get", "pop", "items", "values"),
)
_SIZES = ("shape", "size", "numel", "len")
_METADATA = ("device", "dtype", "ndim", "dim")


class Draw(NamedTuple):
    """Where data enters a frame: a loop's target, a call of `next`, or a library's arguments."""

    depth: int
    iterable: ast.AST | None  # A library's call has none.


@dataclass
class Lineage:
    draws: set[Draw] = field(default_factory=set)
    is_copy: bool = True  # Nothing was computed on the way.
    is_complete: bool = True  # No part of it is from an earlier turn, or could not be followed.
    modules: list[object] = field(default_factory=list)  # These took part in computing it.

    @property
    def only_draw(self) -> Draw | None:
        return next(iter(self.draws)) if len(self.draws) == 1 and self.is_complete else None


class _Context(NamedTuple):
    depth: int
    trail: Trail
    hidden: frozenset[str] = frozenset()  # A comprehension has bound these names.
    counts_sizes: bool = False


def lineage_of(frames: Frames, depth: int, *expressions: ast.AST) -> Lineage:
    """The lineage of expressions at the statement that the frame at `depth` is running."""
    search = _LineageSearch(frames)
    for expression in expressions:
        search.trace_in_frame(depth, expression, counts_sizes=False)
    return search.finish()


class _LineageSearch:
    def __init__(self, frames: Frames) -> None:
        self._frames, self._found = frames, Lineage()
        self._seen: set[tuple[ast.AST, _Context]] = set()
        self._pending: list[tuple[ast.AST, _Context]] = []

    def finish(self) -> Lineage:
        while self._pending and len(self._seen) < _MOST_STEPS:
            self._step(*self._pending.pop())
        self._found.is_complete &= not self._pending
        return self._found

    def trace_in_frame(self, depth: int, node: ast.AST, counts_sizes: bool) -> None:
        trail = trail_to(self._frames.scopes[depth].location)
        self._trace(node, _Context(depth, trail, counts_sizes=counts_sizes))

    def _trace(self, node: ast.AST, at: _Context) -> None:
        if not at.trail:  # The source cannot be read.
            self._found.is_complete = False
        elif (node, at) not in self._seen:
            self._seen.add((node, at))
            self._pending.append((node, at))

    def _step(self, node: Any, at: _Context) -> None:
        called = name_called(node)
        word = called or (node.attr if isinstance(node, ast.Attribute) else "")
        if word in _METADATA or word.endswith("_like") or (word in _SIZES and not at.counts_sizes):
            self._found.is_copy = False
        elif is_path(node):
            self._trace_variable(node, at)
        elif called in _MOVES and isinstance(node.func, ast.Attribute):
            self._trace(node.func.value, at)
        elif isinstance(node, ast.Subscript) and _only_slices(node.slice):
            self._trace(node.value, at)
        else:
            self._trace_parts(node, at._replace(counts_sizes=at.counts_sizes or called == "arange"))

    def _trace_parts(self, node: Any, at: _Context) -> None:
        parts = [n for n in ast.iter_child_nodes(node) if isinstance(n, (ast.expr, ast.keyword))]
        for loop in getattr(node, "generators", ()):
            self._trace(loop.iter, at)
            at = at._replace(hidden=at.hidden | _names_in(loop.target))
        holders = (ast.Tuple, ast.List, ast.Dict, ast.Starred, ast.keyword, ast.Attribute)
        is_holder = isinstance(node, (*holders, ast.Constant)) or hasattr(node, "generators")
        self._found.is_copy &= is_holder
        for part in parts:
            self._trace(part, at)

    def _trace_variable(self, path: ast.expr, at: _Context) -> None:
        if (name := root_of(path)) is None or name in at.hidden:
            return
        value = follow(path, self._frames.variables(at.depth)).value
        if is_a(value, torch.nn.Module):
            self._found.modules.append(value)
            self._found.is_copy = False
            return
        code = self._frames.scopes[at.depth].code
        is_anonymous = code.co_name.startswith("<") and code.co_name != "<module>"
        if is_anonymous:  # The trail is that of the function around the lambda or comprehension.
            self._trace_entry(name, path, at)
            return
        found = reaching(name, at.trail)
        for binding in found.bindings:
            texts = sorted(map(ast.unparse, (path, _without_index(binding.target))), key=len)
            if texts[1].startswith(texts[0]):
                self._found.is_complete &= type(value) is int or not binding.is_carried
                self._trace_binding(binding, at._replace(trail=binding.trail, hidden=frozenset()))
        if found.may_be_from_entry:
            self._trace_entry(name, path, at)

    def _trace_binding(self, binding: Binding, at: _Context) -> None:
        statement = binding.statement
        if binding.is_in_place:
            self._found.is_copy = False
            if value := getattr(statement, "value", None):
                self._trace(value, at)
        elif isinstance(statement, (ast.For, ast.AsyncFor)):
            self._trace_loop(statement.target, statement.iter, binding.target, at)
        elif isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            target = next((each for each in targets if _has(each, binding.target)), targets[0])
            self._trace_assignment(target, statement.value, binding.target, at)
        else:
            self._found.is_complete = False

    def _trace_assignment(self, target: Any, value: Any, wanted: ast.expr, at: _Context) -> None:
        if isinstance(value, ast.Tuple) and (part := _paired(target, value.elts, wanted)):
            self._trace_assignment(*part, wanted, at)
        elif name_called(value) == "next" and value.args:
            self._trace_loop(target, value.args[0], wanted, at)
        elif (
            isinstance(target, ast.Tuple)
            and isinstance(value, ast.Call)
            and not self._reads_data(value, at)
        ):
            self._found.draws.add(Draw(at.depth, value))  # It is such as `x, y = get_batch()`.
        else:
            self._trace(value, at)

    def _trace_loop(self, target: Any, iterable: Any, wanted: ast.expr, at: _Context) -> None:
        called = name_called(iterable)
        sources = [None, *iterable.args[:1]] if called == "enumerate" else None
        sources = iterable.args if called == "zip" else sources
        if sources and (part := _paired(target, sources, wanted)):
            if part[1] is not None:
                self._trace_loop(*part, wanted, at)
        elif called != "range":
            self._found.draws.add(Draw(at.depth, iterable))

    def _reads_data(self, node: ast.AST, at: _Context) -> bool:
        variables = self._frames.variables(at.depth)
        return any(is_data(follow(path, variables).value) for path in paths_in(node))

    def _trace_entry(self, name: str, path: ast.expr, at: _Context) -> None:
        scopes, code = self._frames.scopes, self._frames.scopes[at.depth].code
        if name not in (*code.co_varnames, *code.co_cellvars):
            if (home := self._frames.home_of(name, at.depth)) is not None:
                self.trace_in_frame(home, path, at.counts_sizes)
        elif name not in _parameters_of(code):
            self._found.is_complete &= not code.co_name.startswith("<")
        elif at.depth and scopes[at.depth - 1].location.is_users:
            call = _call_of(code, expression_at(scopes[at.depth - 1].location))
            self._found.is_complete &= call is not None
            for argument in _arguments_for(name, code, call) if call else ():
                self.trace_in_frame(at.depth - 1, argument, at.counts_sizes)
        elif name != "self":
            self._found.draws.add(Draw(at.depth, None))


def _call_of(code: Any, running: ast.AST | None) -> ast.Call | None:
    """The call that entered a function. Without columns, it must be the only one of that name."""
    if isinstance(running, ast.Call) or running is None:
        return running
    calls = [node for node in ast.walk(running) if isinstance(node, ast.Call)]
    named = [call for call in calls if name_called(call) == code.co_name] or calls
    return named[0] if len(named) == 1 else None


def _parameters_of(code: Any) -> list[str]:
    named, more, keywords = inspect.getargs(code)
    return [name for name in (*named, more, keywords) if name]


def _arguments_for(name: str, code: Any, call: ast.Call) -> list[ast.AST]:
    """The argument that a call passes for a parameter, or all that might be it."""
    positional = list(code.co_varnames[: code.co_argcount])
    if positional[:1] in (["self"], ["cls"]) and positional.pop(0) == name:
        is_method = isinstance(call.func, ast.Attribute) and call.func.attr == code.co_name
        return [call.func] if is_method else []
    if given := [each.value for each in call.keywords if each.arg == name]:
        return [*given]
    is_direct = code.co_name in (name_called(call), "forward", "__call__")
    is_spread = any(isinstance(each, ast.Starred) for each in call.args)
    if is_direct and name in positional and not is_spread:
        unnamed = [each for each in call.keywords if each.arg is None]
        return [*(call.args[positional.index(name) :][:1] or unnamed)]
    return [*call.args, *call.keywords]


def _paired(target: Any, sources: list[Any], wanted: ast.expr) -> tuple[Any, Any] | None:
    """The part of a tuple of targets that has `wanted`, and the source at the same place."""
    targets = getattr(target, "elts", [])
    if len(targets) != len(sources) or any(isinstance(n, ast.Starred) for n in targets + sources):
        return None
    return next(
        (pair for pair in zip(targets, sources, strict=True) if _has(pair[0], wanted)), None
    )


def _has(node: ast.AST, part: ast.AST) -> bool:
    return any(each is part for each in ast.walk(node))


def _names_in(node: ast.AST) -> frozenset[str]:
    return frozenset(each.id for each in ast.walk(node) if isinstance(each, ast.Name))


def _without_index(target: Any) -> ast.expr:
    """The longest path within a target such as `batch["ids"][mask]`."""
    while not is_path(target):
        target = target.value
    found: ast.expr = target
    return found


def _only_slices(index: ast.expr) -> bool:
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    return all(isinstance(part, (ast.Slice, ast.Constant, ast.UnaryOp)) for part in parts)
