"""Device code that has no rule, and what is known of it."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from saferepr._base.views import View
from saferepr._base.walking import items_of
from saferepr._watch.inductor.lookups import Lookup
from saferepr._watch.inductor.text import Graph


class KernelKind(Enum):
    COMPILED = auto()
    TRITON = auto()
    OPERATOR = auto()
    CUDA_GRAPH = auto()


@dataclass(frozen=True)
class CompiledGraph:
    """What is worked out once for each of Inductor's graphs."""

    graph: Graph
    lookups: list[Lookup]
    constants: dict[str, View]
    noted: dict[str, int]  # These inputs matter after a fault. The values are their places.
    indices: list[str]  # Of those, these lead to an operand that is checked.
    may_overwrite_inputs: bool


class TritonLaunch:
    def __init__(self, function: object) -> None:
        self._function = weakref.ref(function)
        self.grid: tuple[int, ...] | None = None

    @property
    def function(self) -> Any:
        """The kernel, or None if it has been freed."""
        return self._function()

    def note_grid(self, grid: object) -> None:
        sizes = items_of(grid, 4) or []
        self.grid = tuple(sizes) if sizes and all(type(size) is int for size in sizes) else None


@dataclass(frozen=True, slots=True)
class Kernel:
    kind: KernelKind
    name: str
    written: tuple[str, ...] = ()  # It is declared to change these arguments.
    compiled: CompiledGraph | None = None
    launch: TritonLaunch | None = None
