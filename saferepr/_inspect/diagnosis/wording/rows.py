"""The parts of a culprit's report, in the user's own names."""

from __future__ import annotations

import ast
import builtins

import torch

from saferepr._base import _torch
from saferepr._base.places import Location
from saferepr._base.source_code import expression_at, name_called
from saferepr._base.text import counted
from saferepr._base.views import View
from saferepr._inspect.diagnosis.diagnosis import Row, quoted
from saferepr._inspect.diagnosis.finding.counters import counters_by_frame
from saferepr._inspect.diagnosis.finding.guilty_variable import GuiltyVariable
from saferepr._inspect.display.numbers import dtype_name, list_text, number_text
from saferepr._inspect.evidence.recall import ModuleCall, Scope
from saferepr._watch.operators.requirements import Breach

MAY_BE_DAMAGED = (
    "a kernel that writes out of bounds can damage other tensors before the GPU stops it"
)

_MOST_CALLERS = 5
_NEIGHBOURS = 3
_MOST_RECORDS = 16
_BUILT_ON = {"nll_loss": ["cross_entropy"], "scatter": ["one_hot"], "index": ["index_select"]}
_NOT_OPERATORS = ("backward", "forward", "apply", "to", "cuda")


def function_called(scopes: list[Scope], modules: list[ModuleCall]) -> str | None:
    """The function or module of torch's that the innermost line calls, if its text says so."""
    if modules and modules[-1].callers == len(scopes):
        cls = type(modules[-1].module)
        return cls.__name__ if cls.__name__.endswith("Loss") else None
    return function_called_at(scopes[-1].location) if scopes else None


def function_called_at(location: Location) -> str | None:
    call = expression_at(location)
    function = call.func if isinstance(call, ast.Call) else None
    if isinstance(function, ast.Call):  # A loss that is made on the spot has been freed since.
        return name if (name := name_called(function)).endswith("Loss") else None
    name = name_called(call)
    is_torchs = any(name in vars(home) for home in (torch, torch.nn.functional))
    is_method = isinstance(function, ast.Attribute) and hasattr(torch.Tensor, name)
    is_pythons = isinstance(function, ast.Name) and hasattr(builtins, name)
    return (
        name if (is_torchs or is_method) and not is_pythons and name not in _NOT_OPERATORS else None
    )


def function_named_on(location: Location | None, operator: str) -> str:
    """Where the expression is unknown, the line may still name what is built on the operator."""
    names = (
        name for name in _BUILT_ON.get(operator, ()) if location and f"{name}(" in location.text
    )
    return next(names, operator) if location and location.columns is None else operator


def module_names(modules: list[ModuleCall]) -> tuple[str | None, str | None]:
    """The innermost module's path, and the same behind the outermost's class."""
    if not modules or isinstance(modules[0].module, torch.fx.GraphModule):  # A compiler made it.
        return None, None
    outer, inner = (_torch.without_wrappers(call.module) for call in (modules[0], modules[-1]))
    path = next((name for name, module in outer.named_modules() if module is inner), None)
    if not path:
        return type(inner).__name__, type(inner).__name__
    path = path.replace("_orig_mod.", "")
    return path, f"{type(outer).__name__}.{path}"


def surfaced_row(surfaced: Location) -> Row:
    return Row("note", f"the error surfaced later, at {surfaced.short}; that line is not at fault")


def excerpt_of(scopes: list[Scope], user: Location | None) -> list[str]:
    if user is None:
        return []
    depth, last = max(n for n, s in enumerate(scopes) if s.location is user), len(scopes) - 1
    counters = [with_counters(each) for each in counters_by_frame(scopes)]
    lines = [f"{user}{counters[depth]}", *quoted(user)]
    for n, scope in list(enumerate(scopes))[depth + 1 :]:
        if (n == last or counters[n]) and not scope.location.in_graph:
            function = getattr(scope.code, "co_qualname", scope.code.co_name)
            lines.append(f"through {scope.location.short} in {function}{counters[n]}")
    if depth != last and not scopes[last].location.in_graph:
        lines += quoted(scopes[last].location)
    outer = [n for n in reversed(range(depth)) if not scopes[n].location.in_graph]
    callers = [n for n in outer if scopes[n].location.is_users or counters[n]]
    shown = [n for place, n in enumerate(callers) if place < _MOST_CALLERS or counters[n]]
    return lines + [
        f"called from {scopes[n].location}{counters[n]}" for n in shown[: 2 * _MOST_CALLERS]
    ]


def with_counters(counters: dict[str, int]) -> str:
    texts = [f"{name} = {value}" for name, value in counters.items()]
    return f", with {', '.join(texts[:4])}" if texts else ""


def value_rows(breach: Breach, variable: GuiltyVariable | None) -> list[Row]:
    values, allowed = breach.values, f"; allowed {breach.allowed}" if breach.allowed else ""
    if variable is None:
        text = f"{breach.requirement.operand}, {dtype_name(values.dtype)}{list(values.shape)}"
        if breach.position is not None:
            text += f": {counted(breach.count, 'bad value')}"
        if breach.position:
            text += f", {'at' if breach.count == 1 else 'the first at'} {breach.position}"
        return [Row("operand", text + allowed)]
    value = number_text(breach.value, values.dtype)
    text = f"{variable}{variable.suspect.qualifier} = {value}{allowed}"
    if breach.count > 1:
        text += f". It is the first of {breach.count:,} bad values among {values.numel():,}"
    elif values.numel() > 2:
        text += f". The other {values.numel() - 1:,} are fine"
    return [Row("value", text), *_near(variable)]


def _near(variable: GuiltyVariable) -> list[Row]:
    view, read = variable.suspect.view, variable.suspect.access.read
    axes = [axis for axis, size in enumerate(view.shape) if size > 1]
    if not (axes and read):
        return []
    index: list[int | slice] = [*variable.position]
    at = variable.position[axes[-1]]
    start, stop = max(0, at - _NEIGHBOURS), min(view.shape[axes[-1]], at + _NEIGHBOURS + 1)
    index[axes[-1]] = slice(start, stop)
    values = view.part(*index).values(read)
    where = ", ".join(f"{start}:{stop}" if isinstance(i, slice) else str(i) for i in index)
    return [Row("near", f"{variable.suspect.name}[{where}] = {list_text(values, values.shape)}")]


def indexed_row(name: str | None, view: View) -> Row:
    shape = f"{dtype_name(view.dtype)}{list(view.shape)}"
    return Row("indexed", f"{name}, {shape}" if name else f"a tensor, {shape}")
