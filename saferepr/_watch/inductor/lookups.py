"""The nodes of a compiled graph that have a rule, and so can assert."""

from __future__ import annotations

import ast
from dataclasses import dataclass

import torch

from saferepr._watch.inductor.text import Graph, GraphNode
from saferepr._watch.operators.table import Operator, operators


@dataclass(frozen=True, eq=False)
class Lookup:
    node: GraphNode
    operator: Operator
    arguments: dict[str, str]  # Each is an expression of the graph's.
    steps: list[GraphNode]  # These compute the operands that the rule checks.


def lookups_in(graph: Graph) -> list[Lookup]:
    found = []
    for node in graph.nodes.values():
        if operator := node.operator:
            operator, arguments = _as_loss(graph, node) or (operator, _arguments(node, operator))
            checked = [arguments.get(operator.names[place], "") for place in operator.checked]
            steps = graph.leading_to(graph.read_by(" ".join(checked)), node)
            found.append(Lookup(node, operator, arguments, steps))
    return found


def _parsed(node: GraphNode) -> tuple[list[str], dict[str, str]]:
    call = ast.parse(node.code, mode="eval").body
    assert isinstance(call, ast.Call)
    named = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg}
    return [*map(ast.unparse, call.args)], named


def _arguments(node: GraphNode, operator: Operator) -> dict[str, str]:
    given, named = _parsed(node)
    return dict(zip(operator.names, given, strict=False)) | named


def _as_loss(graph: Graph, node: GraphNode) -> tuple[Operator, dict[str, str]] | None:
    """Compiled, nll_loss is `gather(x, 1, where(target != ignored, target, 0)[:, None])`."""

    def operands(name: str, target: str) -> list[str]:
        inner = graph.nodes.get(name)
        return _parsed(inner)[0] if inner and inner.target == target else ["", "", ""]

    scores, axis, index, *_ = operands(node.name, "aten.gather.default")
    mask, target, _ = operands(operands(index, "aten.unsqueeze.default")[0], "aten.where.self")
    compared, ignored, *_ = operands(mask, "aten.ne.Scalar")
    if not (target and target == compared and axis == "1"):
        return None
    arguments = {"self": scores, "target": target, "weight": "None", "ignore_index": ignored}
    return operators()[torch.ops.aten.nll_loss_forward.default], {**arguments, "reduction": "1"}
