"""Computes a lookup's operands again on the CPU, and nothing else of its graph."""

from __future__ import annotations

import math
import operator
import re
import time
from collections.abc import Callable
from typing import Any

import torch

from saferepr._base.interrupts import ours
from saferepr._watch.inductor.lookups import Lookup
from saferepr._watch.inductor.text import Graph, GraphNode

_TENSOR = re.compile(r"(?P<dtype>\w+)\[(?P<shape>.*?)\]\[")
_SYMBOL = re.compile(r"Sym\((\w+)\)")
_DTYPES = {
    **{"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64},
    **{"i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64},
    **{"u8": torch.uint8, "b8": torch.bool},
}
_MOST_ELEMENTS = 1 << 28


class UnknowableError(Exception):
    """The message is the reason, for the user."""


class Evaluation:
    """Computes a graph's nodes on the CPU. Use it with torch functions disabled."""

    def __init__(
        self,
        graph: Graph,
        sizes: dict[str, int],
        load: Callable[[GraphNode], object],
        deadline: float,
    ) -> None:
        """`sizes` has the inputs that are numbers. `load` copies any other, or a constant."""
        self._graph, self._load, self._deadline = graph, load, deadline
        self._names: dict[str, Any] = {"torch": torch, "inf": math.inf, "nan": math.nan, **sizes}
        self._names |= {"math": math, "operator": operator, "device": lambda **_: "cpu"}
        self._symbols = {
            symbol[1]: sizes[node.name]
            for node in graph.inputs
            if node.name in sizes and (symbol := _SYMBOL.fullmatch(node.type or ""))
        }

    def arguments_of(self, lookup: Lookup) -> dict[str, Any]:
        """A tensor that the rule does not check has no values: it is on the meta device."""
        for node in lookup.steps:
            _refuse_if_unrepeatable(node)
        if sum(map(self._elements_of, lookup.steps)) > _MOST_ELEMENTS:
            raise UnknowableError("it takes too much memory to compute again")
        names = dict(self._names)
        try:
            for node in lookup.steps:
                self._run(node, names)
            for node in self._graph.read_by(" ".join(lookup.arguments.values())):
                if node.name not in names:
                    names[node.name] = self._without_values(node)
            return {name: eval(code, names) for name, code in lookup.arguments.items()}
        except UnknowableError:
            raise
        except ours(Exception) as error:  # The CPU lacks a kernel, or an earlier lookup is bad.
            raise UnknowableError(f"computing it again raised {type(error).__name__}") from None

    def _run(self, node: GraphNode, names: dict[str, Any]) -> None:
        if time.monotonic() > self._deadline:
            raise UnknowableError("it takes too long to compute again")
        if node.name not in names:
            is_given = not node.code or node.code.startswith("self.")
            names[node.name] = self._load(node) if is_given else eval(node.code, names)

    def _shape_of(self, node: GraphNode) -> list[int] | None:
        found = _TENSOR.match(node.type or "")
        try:
            return list(eval(f"[{found['shape']}]", dict(self._symbols))) if found else None
        except ours(NameError):  # Its size depends on values.
            return None

    def _elements_of(self, node: GraphNode) -> int:
        return math.prod(self._shape_of(node) or []) if node.base is node else 0

    def _without_values(self, node: GraphNode) -> object:
        if size := re.fullmatch(r"Sym\((.*)\)", node.type or ""):
            return eval(size[1], dict(self._symbols))
        found, shape = _TENSOR.match(node.type or ""), self._shape_of(node)
        if found is None or shape is None:
            raise UnknowableError("the size of what it indexes is unknown")
        return torch.empty(shape, dtype=_DTYPES.get(found["dtype"]), device="meta")


def _refuse_if_unrepeatable(node: GraphNode) -> None:
    if node.is_foreign or (node.target and not node.overload):
        raise UnknowableError("it comes from a custom kernel")
    if node.overload and (
        torch.Tag.nondeterministic_seeded in node.overload.tags or "inductor_" in node.code
    ):
        raise UnknowableError("it is random")
