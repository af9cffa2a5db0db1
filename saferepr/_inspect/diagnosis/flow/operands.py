"""Which part of the culprit's expression is the bad operand, and which is the indexed tensor."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from saferepr._base.source_code import expression_at, is_path, name_called
from saferepr._base.walking import is_a
from saferepr._inspect.diagnosis.flow.lineage import Draw, Lineage, lineage_of
from saferepr._inspect.diagnosis.names import Frames, follow, is_data, named_in
from saferepr._inspect.evidence.recall import ModuleCall, arguments_of, plain
from saferepr._watch.recorder.call import Call

_LOSS = ("input", "target")
_ALONG_A_DIMENSION = ("indexed", "dim", "index")
# These are the leading parameters of torch's functions. A method's receiver is the first of them.
_PARAMETERS: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys(("cross_entropy", "nll_loss", "binary_cross_entropy"), _LOSS),
    **dict.fromkeys(("gather", "index_select", "index_add", "index_copy"), _ALONG_A_DIMENSION),
    **dict.fromkeys(("index_fill", "scatter", "scatter_add", "scatter_reduce"), _ALONG_A_DIMENSION),
    **dict.fromkeys(("embedding", "embedding_bag"), ("indices", "indexed", "offsets")),
    **dict.fromkeys(("multinomial", "bernoulli", "poisson"), ("input",)),
    "multi_margin_loss": _LOSS,
    "one_hot": ("index",),
    "take": ("indexed", "index"),
}
_KEYWORDS = {"indices": "input", "indexed": "weight"}


@dataclass(frozen=True)
class Operands:
    """Parts of the innermost frame's expression. A part that it does not show is None."""

    bad: ast.expr | None = None
    indexed: ast.expr | None = None
    # Torch first applies an integer, a None or a slice that stands beside an index. The operator
    # then gets a view, whose dimensions only a slice leaves with their numbers.
    is_whole: bool = True
    keeps_dimensions: bool = True


def operands_at(frames: Frames, call: Call, operand: str, modules: list[ModuleCall]) -> Operands:
    """The operands in the innermost line. `operand` is the rule's name for the bad one."""
    operator = call.operator.rule.name
    if not frames.scopes or (node := expression_at(frames.scopes[-1].location)) is None:
        return Operands()
    # Without columns, or in an assignment to an element, the statement may have one part that fits.
    is_exact = frames.scopes[-1].location.columns and isinstance(node, ast.expr)
    parts = [node] if is_exact else [each for each in ast.walk(node) if not is_path(each)]
    kind = ast.Subscript if operator in ("index", "index_put") else ast.Call
    fitting = [each for each in parts if isinstance(each, kind)]
    if operator == "index_put":
        fitting = [each for each in fitting if isinstance(getattr(each, "ctx", None), ast.Store)]
    readings = (
        _of_subscript(part, frames, operand, call)
        if isinstance(part, ast.Subscript)
        else _of_call(part, frames, operand, modules)
        for part in fitting
    )
    found = [each for each in readings if each.bad]
    return found[0] if len(found) == 1 else Operands()


def _of_subscript(node: ast.Subscript, frames: Frames, operand: str, call: Call) -> Operands:
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    narrowing = [part for part in parts if ast.unparse(part) not in (":", "...")]
    indices = [part for part in narrowing if not isinstance(part, ast.Slice)]
    # The text does not show whether `t` is an integer, but the operator got only the tensors.
    tensors = sum(index is not None for index in arguments_of(call)["indices"])
    keeps_dimensions = len(indices) == tensors and all(_may_be_one(i, frames) for i in indices)
    bad = _index_in(node.slice, operand) if keeps_dimensions else node.slice
    return Operands(bad, node.value, keeps_dimensions and indices == narrowing, keeps_dimensions)


def _may_be_one(index: ast.expr, frames: Frames) -> bool:
    """Whether a part of a subscript may be one index tensor, and not a tuple of parts or a bool."""
    if not is_path(index):
        return not isinstance(index, (ast.Constant, ast.Starred))
    followed = follow(index, frames.variables(len(frames.scopes) - 1))
    return not (followed.is_whole and is_a(plain(followed.value), tuple, bool))


def _of_call(node: ast.AST, frames: Frames, operand: str, modules: list[ModuleCall]) -> Operands:
    if not isinstance(node, ast.Call) or any(isinstance(a, ast.Starred) for a in node.args):
        return Operands()
    parameters, arguments = _signature_of(node, frames, modules[-1].module if modules else None)
    given = dict(zip(parameters, arguments, strict=False))
    keywords = {each.arg: each.value for each in node.keywords}
    for name in parameters[len(arguments) :]:
        given[name] = keywords.get(_KEYWORDS.get(name, name))
    return Operands(given.get(operand), given.get("indexed"))


def lineage_of_operand(
    frames: Frames, operands: Operands, modules: list[ModuleCall], is_index: bool
) -> Lineage | None:
    """Where the bad operand came from, or None if the source does not show that."""
    if not frames.users():
        return _of_models_arguments(modules)
    depth = frames.user
    if operands.bad and depth == len(frames.scopes) - 1:
        return lineage_of(frames, depth, operands.bad)
    # The operand was made out of sight, from anything that the call was given.
    if (node := expression_at(frames.scopes[depth].location)) is None:
        return None
    if isinstance(node, (ast.Assign, ast.Return, ast.Expr)):  # Python has recorded no columns.
        node = node.value or node
    found = replace(lineage_of(frames, depth, node), is_copy=False)
    if not found.draws and modules and modules[0].callers > depth + 1:
        return _of_models_arguments(modules)
    if is_index and not isinstance(node, ast.Call):
        return None
    for argument in [*node.args, *node.keywords] if isinstance(node, ast.Call) else ():
        named = named_in(argument, frames.variables(depth)).values()
        may_be_tensor = any(map(is_data, named)) or any(map(name_called, ast.walk(argument)))
        found.is_complete &= not may_be_tensor or bool(lineage_of(frames, depth, argument).draws)
    return found


def _of_models_arguments(modules: list[ModuleCall]) -> Lineage | None:
    return Lineage({Draw(modules[0].callers, None)}, is_copy=False) if modules else None


def _index_in(index: ast.expr, operand: str) -> ast.expr:
    """The part of `x[rows, columns]` that an operand such as `indices[1]` is, or else both."""
    parts = index.elts if isinstance(index, ast.Tuple) else []
    place = operand.partition("[")[2].rstrip("]")
    is_plain = "..." not in map(ast.unparse, parts)
    return parts[int(place)] if is_plain and place.isdigit() and int(place) < len(parts) else index


def _signature_of(
    call: ast.Call, frames: Frames, module: object
) -> tuple[tuple[str, ...], list[Any]]:
    variables = frames.variables(len(frames.scopes) - 1)
    callee = follow(call.func, variables) if is_path(call.func) else None
    if name_called(call.func).endswith("Loss"):
        return _LOSS, call.args
    if callee and callee.is_whole and is_a(callee.value, torch.nn.Module):
        is_table = is_a(module, torch.nn.Embedding, torch.nn.EmbeddingBag)
        is_loss = type(module).__name__.endswith("Loss")
        of_module = ("indices", "offsets") if is_table else _LOSS if is_loss else ()
        return of_module if callee.value is module else (), call.args
    parameters = _PARAMETERS.get(name_called(call).removesuffix("_"), ())
    receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
    is_function = receiver is None or ast.unparse(receiver).endswith(("torch", "F", "functional"))
    return parameters, call.args if is_function else [receiver, *call.args]
