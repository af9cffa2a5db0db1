"""Finds the lookup that broke its rule, in the compiled graph in which the device stopped."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from saferepr._base.places import Location
from saferepr._base.views import Read, View
from saferepr._inspect.evidence.recall import arguments_of
from saferepr._watch.device.interface import Span, UnreadableError
from saferepr._watch.inductor.evaluation import Evaluation, UnknowableError
from saferepr._watch.inductor.lookups import Lookup
from saferepr._watch.inductor.text import GraphNode
from saferepr._watch.operators.requirements import Breach, first_breach
from saferepr._watch.recorder.call import Call, KernelCall
from saferepr._watch.recorder.interface import MarkedCall
from saferepr._watch.recorder.kernel import CompiledGraph
from saferepr._watch.recorder.notes import Container, Held
from saferepr._watch.recorder.stack import NotedFrame, NotedStack

_SECONDS = 20.0


@dataclass
class Inquiry:
    call: Call | None = None
    breach: Breach | None = None
    # Where no lookup is guilty, these could not be cleared, each for its reason.
    doubts: dict[Lookup, str] = field(default_factory=dict)


@dataclass(frozen=True)
class GraphInputs:
    """A graph's inputs. Each counts only where it is known to be as the graph found it."""

    marked: MarkedCall
    call: KernelCall
    compiled: CompiledGraph
    witness_of: Callable[[View], Read | None]
    rescue: Read

    @functools.cached_property
    def noted(self) -> dict[str, object]:
        return arguments_of(self.call)

    def load(self, node: GraphNode) -> object:
        view = self.compiled.constants.get(node.name) if node.code else self.noted.get(node.name)
        if not isinstance(view, View) or view.device != self.call.device.name:
            raise UnknowableError("it comes from a tensor that was not on the device")
        if witness := self.witness_of(view):
            return view.values(witness)
        if not node.code and self._may_have_changed(view):
            raise UnknowableError("the graph may have overwritten what it comes from")
        try:
            return view.values(self.rescue)
        except UnreadableError as error:
            raise UnknowableError(str(error)) from None

    def _may_have_changed(self, view: View) -> bool:
        marked, device = self.marked, self.call.device
        if self.compiled.may_overwrite_inputs or marked.started is None:
            return True
        written = [self.noted[name] for name in self.call.kernel.written]
        is_written = any(isinstance(each, View) and view.overlaps(each) for each in written)
        span = Span(view.address, view.span)
        is_reused = device.was_allocated(span, marked.started, marked.ended) is not False
        return is_written or is_reused or device.is_in_private_pool(view.address)


def inquire(inputs: GraphInputs) -> Inquiry:
    """Compute each lookup's operands again. Call this with torch functions disabled."""
    outer, known, inquiry = inputs.call, inputs.compiled, Inquiry()
    sizes = {name: value for name, value in inputs.noted.items() if type(value) is int}
    evaluation = Evaluation(known.graph, sizes, inputs.load, time.monotonic() + _SECONDS)
    wrapped: list[Inquiry] = []
    # What a lookup depends on has fewer steps than it has, and so is tried before it.
    for lookup in sorted(known.lookups, key=lambda lookup: len(lookup.steps)):
        try:
            arguments = lookup.operator.bind((), evaluation.arguments_of(lookup))
        except UnknowableError as error:
            inquiry.doubts[lookup] = str(error)
            continue
        if breach := first_breach(lookup.operator.requirements(arguments)):
            found = Inquiry(_call_of(lookup, arguments, outer), breach)
            if not _may_wrap_around(breach):
                return found
            wrapped.append(found)
    is_only_suspect = len(wrapped) == 1 and not inquiry.doubts and not foreign_nodes(outer)
    return wrapped[0] if is_only_suspect else inquiry


def foreign_nodes(call: KernelCall) -> list[GraphNode]:
    nodes = call.kernel.compiled.graph.nodes.values() if call.kernel.compiled else ()
    return [node for node in nodes if node.is_foreign]


def _may_wrap_around(breach: Breach) -> bool:
    """Some of Inductor's kernels count a negative index from the end, where torch's assert."""
    if not (breach.requirement.is_index and breach.allowed and breach.allowed.max is not None):
        return False
    bad = breach.values[breach.requirement.bad(breach.values)]
    return bool(((-breach.allowed.max - 1 <= bad) & (bad < 0)).all())


def _call_of(lookup: Lookup, arguments: dict[str, Any], outer: KernelCall) -> Call:
    """The call that eager code would have made."""

    def note(value: object) -> object:
        if isinstance(value, list):
            return Container(list, None, [note(item) for item in value])
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_meta:
            return View(0, value.dtype, tuple(value.shape), value.stride(), outer.device.name)
        return Held(value)

    notes = {name: note(value) for name, value in arguments.items()}
    stack = with_inlined(outer.stack, lookup.node.place)
    return Call(outer.device, stack, outer.modes, outer.backward, lookup.operator, [], notes)


def with_inlined(stack: NotedStack, place: Location | None) -> NotedStack:
    """The stack, with a frame for a line that was compiled into the graph."""
    if place is None:
        return stack
    names = {"co_qualname": place.function} if sys.version_info >= (3, 11) else {}
    code: Any = compile("", place.file, "exec")
    code = code.replace(co_name=place.function, co_firstlineno=place.line, **names)
    calls = [replace(call, inner_frames=call.inner_frames + 1) for call in stack.module_calls]
    return replace(
        stack, frames=[NotedFrame(code, -1, [], [], None), *stack.frames], module_calls=calls
    )
