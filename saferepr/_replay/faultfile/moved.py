"""Gets back a tensor that was moved to the device inside a call, as in `loss(out, y.cuda())`.

The host runs on after a fault, so `y` is soon another batch. Its copy on the device is frozen.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from saferepr._base.source_code import expression_at
from saferepr._base.views import View
from saferepr._inspect.diagnosis.names import named_at
from saferepr._inspect.evidence.recall import (
    Scope,
    arguments_of,
    leaves,
    module_calls_of,
    scopes_of,
)
from saferepr._watch.recorder.call import Call, KernelCall
from saferepr._watch.recorder.notes import Container


def with_moved_tensors(call: Call | KernelCall) -> list[Scope]:
    """The call's scopes, in which a host tensor that was being passed on is its device copy."""
    scopes = scopes_of(call)
    received = {each.callers: _views([each.args, each.kwargs]) for each in module_calls_of(call)}
    received.setdefault(len(scopes), _views([*arguments_of(call).values()]))
    return [
        _with_copies(scope, received[depth]) if depth in received else scope
        for depth, scope in enumerate(scopes, 1)
    ]


def _views(values: list[Any]) -> set[View]:
    """The noted tensors among `values`, each of which may be a list."""
    items = [item for v in values for item in (v if type(v) in (list, tuple) else [v])]
    return {leaf for item in items for leaf in leaves(item) if type(leaf) is View}


def _with_copies(scope: Scope, received: set[View]) -> Scope:
    unnamed = received - _views([*scope.variables.values()])
    moved, copies = set(_moved_in(scope)), {}
    for host in moved:
        alike = [view for view in unnamed if _are_alike(view, host) and view.device.type != "cpu"]
        if len(alike) == sum(_are_alike(other, host) for other in moved) == 1:
            copies[host] = alike[0]
    variables = {name: _replaced(value, copies) for name, value in scope.variables.items()}
    return replace(scope, variables=variables)


def _moved_in(scope: Scope) -> Iterator[View]:
    """The host tensors that the running expression passes on with `.cuda()` or `.to()` alone."""
    expression, named = expression_at(scope.location), named_at(scope.location, scope.variables)
    if isinstance(expression, ast.Call):
        arguments = [*expression.args, *(keyword.value for keyword in expression.keywords)]
    else:
        arguments = [expression.slice] if isinstance(expression, ast.Subscript) else []
    for argument in arguments:
        method = argument.func if isinstance(argument, ast.Call) else None
        if isinstance(method, ast.Attribute) and method.attr in ("cuda", "to"):
            host = named.get(ast.unparse(method.value))
            if type(host) is View and host.device.type == "cpu":
                yield host


def _are_alike(one: View, other: View) -> bool:
    facts = ((tuple(view.shape), view.dtype, view.requires_grad) for view in (one, other))
    return len(set(facts)) == 1


def _replaced(value: object, copies: dict[View, View]) -> object:
    if type(value) is Container and copies:
        return Container(value.cls, value.keys, [_replaced(item, copies) for item in value.items])
    return copies.get(value, value) if type(value) is View else value
