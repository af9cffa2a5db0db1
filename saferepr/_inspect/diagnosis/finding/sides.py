"""The operands of the expression that raised a device mismatch, in the user's words."""

from __future__ import annotations

import ast
import re
import types
from dataclasses import dataclass, replace
from typing import Any

import torch

from saferepr._base.places import Owner
from saferepr._base.source_code import expression_at, is_path, root_of
from saferepr._base.text import one_line
from saferepr._base.walking import attributes_of, is_a, items_of, pairs_of
from saferepr._inspect.diagnosis.names import follow, named_at, tensors_named
from saferepr._inspect.diagnosis.target import Position

_DEVICE = re.compile(r"\b(cpu|cuda:\d+)\b")
_LONGEST_TEXT, _MOST_ITEMS = 60, 64
# Torch's functions for sequences take these on the CPU, wherever their other operands are.
_LENGTHS = ("batch_sizes", "input_lengths", "target_lengths")


@dataclass(frozen=True, eq=False)
class Side:
    text: str
    device: torch.device | None
    tensor: torch.Tensor | None = None  # An intermediate result has been freed.
    is_left_behind: bool = False  # It is a module's plain attribute, apart from all its weights.
    is_indexed: bool = False


def sides_of(positions: list[Position], user: int, message: str) -> list[Side]:
    """The operands whose devices are known. `positions[user]` is the frame that is quoted."""
    sides = _operands_in(positions[-1])
    known = {side.device for side in sides if side.device}
    unknown = [side for side in sides if side.device is None]
    others = {torch.device(name) for name in _DEVICE.findall(message)} - known
    if len(known) == len(unknown) == len(others) == 1:
        sides = [replace(side, device=side.device or min(others, key=str)) for side in sides]
    placed = [side for side in sides if side.device]
    if user == len(positions) - 1:
        return placed
    names = _users_names(positions, user)
    return [_renamed(side, names, positions) for side in placed]


def _variables_of(position: Position) -> dict[str, object]:
    return {**position.frame.f_globals, **position.variables}


def _operands_in(position: Position) -> list[Side]:
    node: Any = expression_at(position.location)
    if position.location.columns is None:
        # Without columns, the statement's outermost operation raised only if it has no other.
        node = node if isinstance(node, ast.AugAssign) else getattr(node, "value", node)
        if node is None or not all(map(_is_atom, _parts_of(node))):
            return []
    access = node.targets[-1] if isinstance(node, ast.Assign) else node
    indexed, *indices = _parts_of(access) if isinstance(access, ast.Subscript) else [None]
    variables = _variables_of(position)
    return [
        replace(side, is_indexed=part is indexed)
        for part in _parts_of(node)
        for side in _sides_for(part, variables)
        if not _may_meet_any_device(side, is_index=part in indices)
    ]


def _may_meet_any_device(side: Side, is_index: bool) -> bool:
    if side.tensor is None or not side.tensor.is_cpu:
        return False
    return is_index or not side.tensor.dim() or side.text in _LENGTHS


def _is_atom(node: ast.AST) -> bool:
    return is_path(node) or isinstance(node, ast.Constant)


def _parts_of(node: Any) -> list[ast.expr]:
    """The direct operands of one operation, with lists of them spread out."""
    parts: list[Any] = []
    if isinstance(node, ast.Call):
        receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        parts = [*receiver, *node.args, *(each.value for each in node.keywords)]
    elif isinstance(node, ast.Assign) and isinstance(node.targets[-1], ast.Subscript):
        parts = [*_parts_of(node.targets[-1]), node.value]
    elif isinstance(node, (ast.BinOp, ast.Compare, ast.AugAssign, ast.Subscript)):
        parts = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
    parts = [each.value if isinstance(each, ast.Starred) else each for each in parts]
    return [item for each in parts for item in getattr(each, "elts", [each])]


def _sides_for(node: ast.expr, variables: dict[str, object]) -> list[Side]:
    text = one_line(ast.unparse(node), _LONGEST_TEXT)
    if isinstance(node, ast.Slice) or not any(isinstance(n, ast.Name) for n in ast.walk(node)):
        return []
    if not is_path(node):
        return [Side(text, None)]
    _, value, is_whole = follow(node, variables)
    if not is_whole:  # It may be a property's result, but no tensor is looked for in a namespace.
        is_namespace = is_a(variables.get(root_of(node) or ""), types.ModuleType, type)
        return [] if is_namespace else [Side(text, None)]
    holder = follow(node.value, variables).value if isinstance(node, ast.Attribute) else None
    is_plain = is_a(holder, torch.nn.Module) and getattr(node, "attr", "") in attributes_of(holder)
    items = items_of(value, _MOST_ITEMS) if is_a(value, list, tuple) else None
    named = [(f"{text}[{n}]", item) for n, item in enumerate(items)] if items else [(text, value)]
    return [
        Side(name, tensor.device, tensor, is_plain and tensor.device not in devices_of(holder))
        for name, tensor in named
        if is_a(tensor, torch.Tensor)
    ]


def devices_of(module: Any) -> set[torch.device]:
    return {weight.device for weight in torch.nn.Module.parameters(module)}


def _users_names(positions: list[Position], user: int) -> dict[int, str]:
    """The user's expression for each tensor that went into the quoted call, by the tensor's id."""
    at, names = positions[user], {}
    call, inner = expression_at(at.location), positions[user + 1]
    if isinstance(call, ast.Call) and at.location.columns:
        for node, value in _arguments_given(call, inner):
            names[id(value)] = one_line(ast.unparse(node), _LONGEST_TEXT)
    named = named_at(at.location, _variables_of(at))
    running = [each.variables.get("self") for each in positions[user + 1 :]]
    modules = [each for each in running if is_a(each, torch.nn.Module)]
    paths = tensors_named(named, modules[-1] if modules else None)
    return {id(tensor): name for name, tensor in reversed([*paths])} | names


def _arguments_given(call: ast.Call, inner: Position) -> list[tuple[ast.expr, object]]:
    """Each argument's expression and value. Only a module's call is known to keep the values."""
    variables = inner.variables
    is_module = inner.owner is Owner.TORCH and is_a(variables.get("self"), torch.nn.Module)
    given, keywords = items_of(variables.get("args")), pairs_of(variables.get("kwargs"))
    if not is_module or given is None or any(isinstance(a, ast.Starred) for a in call.args):
        return []
    by_name = dict(keywords or ())
    named = [(each.value, by_name[each.arg]) for each in call.keywords if each.arg in by_name]
    return [*zip(call.args, given, strict=False), *named]


def _renamed(side: Side, names: dict[int, str], positions: list[Position]) -> Side:
    if side.tensor is not None and id(side.tensor) in names:
        return replace(side, text=names[id(side.tensor)])
    inner = positions[-1]
    if inner.owner is not Owner.TORCH:
        return replace(side, text=f"{side.text} (in {inner.location.function})")
    # Torch's own variables mean nothing to the user, so they become words.
    module = inner.variables.get("self")
    where = type(module).__name__ if is_a(module, torch.nn.Module) else inner.location.function
    word = side.text.removeprefix("self.")
    return replace(side, text=f"the {word if word.isidentifier() else 'operand'} of {where}")
