"""Gives a script's saved functions and classes what an edit has changed outside their code."""

from __future__ import annotations

import ast
import gc
import types
from contextlib import ExitStack
from typing import Any

from saferepr._base.interrupts import ignoring
from saferepr._base.source_code import parse
from saferepr._replay.restart.outline import identity_of
from saferepr._replay.restart.revision import Revision


def redefine(functions: list[types.FunctionType], revision: Revision, undo: ExitStack) -> None:
    """`functions` have their new code already, and get their new defaults and fellow methods."""
    nodes = ast.walk(parse(revision.new) or ast.Module([], []))
    edited = revision.edited_headers()
    by_identity = {identity_of(node): node for node in edited}
    for function in functions:
        if node := by_identity.get((function.__code__.co_name, function.__code__.co_firstlineno)):
            with ignoring(Exception):  # A default may need a variable of an enclosing function.
                bare = ast.FunctionDef(**{**vars(node), "decorator_list": []})
                new = _defined(bare, revision.file, function.__globals__)
                function.__defaults__, function.__kwdefaults__ = (
                    new.__defaults__,
                    new.__kwdefaults__,
                )
    for holder in (node for node in nodes if isinstance(node, ast.ClassDef)):
        for method in (
            node for node in edited if identity_of(node) in map(_identity_if_any, holder.body)
        ):
            _add_method(holder.name, method, functions, revision.file, undo)


def _identity_if_any(statement: ast.stmt) -> tuple[str, int] | None:
    return identity_of(statement) if isinstance(statement, ast.FunctionDef) else None


def _add_method(
    class_name: str,
    method: ast.FunctionDef,
    functions: list[types.FunctionType],
    file: str,
    undo: ExitStack,
) -> None:
    classes = [
        c for c in gc.get_objects() if issubclass(type(c), type) and c.__name__ == class_name
    ]
    for cls in classes:
        fellow = next((f for f in functions if vars(cls).get(f.__name__) is f), None)
        if fellow and method.name not in vars(cls):
            with ignoring(Exception):  # The replay will say what is missing, if it matters.
                setattr(cls, method.name, _defined(method, file, fellow.__globals__))
                undo.callback(delattr, cls, method.name)  # The old code gets the same class.


def _defined(node: ast.FunctionDef, file: str, namespace: dict[str, object]) -> Any:
    defined: dict[str, object] = {}
    exec(compile(ast.Module([node], []), file, "exec"), namespace, defined)
    return defined[node.name]
