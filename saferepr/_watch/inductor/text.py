"""Reads a compiled graph's text, which is Python with one node to a line and survives the cache."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch

from saferepr._base import _torch
from saferepr._base.places import Location
from saferepr._watch.inductor.quotes import Quote
from saferepr._watch.operators.table import Operator, operators

_INPUT = re.compile(r'(\w+)(?:: "([^"]*)")?')
_PLACE = re.compile(r"# (?:Backward of forward node: )?File: (.+):(\d+) in (\S+), code: ?(.*)")
_NODE = re.compile(r'(\w+)(?:: "([^"]*)")? = (.*?)(?:;  [\w =]+ = None)?')
_CALL = re.compile(r"torch\.ops\.([\w.]+)\(")
_NAME = re.compile(r"""(?<![\w.'"])[A-Za-z_]\w*\b(?! ?=[^=])""")
_TORCHS_OWN = ("aten.", "prims.")


@dataclass(frozen=True, eq=False)
class GraphNode:
    name: str
    type: str | None  # It looks like `i64[s0, 8][8, 1]cuda:0`, or `Sym(s0)`.
    code: str = ""  # An input has none.
    quote: Quote | None = None
    reads: tuple[GraphNode, ...] = ()

    @property
    def place(self) -> Location | None:
        return self.quote.place if self.quote else None

    @functools.cached_property
    def target(self) -> str | None:
        return found[1] if (found := _CALL.match(self.code)) else None

    @functools.cached_property
    def overload(self) -> _torch.Overload | None:
        found: object = torch.ops
        for part in (self.target or "").split("."):
            found = getattr(found, part, None) if part else None
        return found if isinstance(found, _torch.Overload) else None

    @property
    def operator(self) -> Operator | None:
        return operators().get(self.overload) if self.overload else None

    @property
    def is_foreign(self) -> bool:
        """Whether it runs a custom operator, a user's Triton kernel or another graph."""
        return self.target is not None and not self.target.startswith(_TORCHS_OWN)

    @property
    def written(self) -> list[GraphNode]:
        """The nodes whose memory it may change."""
        if self.overload and not _torch.schema_of(self.overload).is_mutable:
            return []
        changed = self.reads if self.is_foreign else self.reads[:1] if self.overload else ()
        return [node.base for node in changed]

    @property
    def base(self) -> GraphNode:
        """The node that made the memory in which its result lies."""
        schema = _torch.schema_of(self.overload) if self.overload else None
        is_item = self.target is None and len(self.reads) == 1
        is_alias = is_item or (schema and any(each.alias_info for each in schema.returns))
        return self.reads[0].base if is_alias and self.reads else self


class Graph:
    def __init__(self, text: str, running_files: Collection[str] = ()) -> None:
        header, *lines = text.partition("def forward(self")[2].splitlines() or [""]
        self.inputs = [GraphNode(name, kind or None) for name, kind in _INPUT.findall(header)]
        self.nodes = {node.name: node for node in self.inputs}
        quote = None
        for line in map(str.strip, lines):
            if line.startswith("return "):
                break
            if line.startswith("#"):
                at = _PLACE.match(line)
                quote = at and Quote(Location(at[1], int(at[2]), at[3]), at[4], running_files)
            elif found := _NODE.fullmatch(line):
                name, kind, code = found.groups()
                self.nodes[name] = GraphNode(name, kind, code, quote, self.read_by(code))
        self._order = {node: n for n, node in enumerate(self.nodes.values())}
        self._writers = [node for node in self.nodes.values() if node.written]

    def read_by(self, code: str) -> tuple[GraphNode, ...]:
        return tuple(self.nodes[name] for name in _NAME.findall(code) if name in self.nodes)

    def leading_to(self, wanted: Iterable[GraphNode], reader: GraphNode) -> list[GraphNode]:
        """The nodes, in order, that must run for `wanted` to be as `reader` found them."""
        writers = [node for node in self._writers if self._order[node] < self._order[reader]]
        found, pending = set[GraphNode](), list(wanted)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += [*node.reads, *(each for each in writers if node in each.written)]
        return sorted(found, key=self._order.__getitem__)
