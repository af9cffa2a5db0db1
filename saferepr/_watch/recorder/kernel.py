"""Device code that has no rule, and what is known of it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from saferepr._base.views import View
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


@dataclass
class TritonLaunch:
    function: Any
    grid: object  # One that is a function is replaced by its result.


@dataclass(frozen=True, slots=True)
class Kernel:
    kind: KernelKind
    name: str
    written: tuple[str, ...] = ()  # It is declared to change these arguments.
    compiled: CompiledGraph | None = None
    launch: TritonLaunch | None = None
