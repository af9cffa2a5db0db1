"""Notes the Python stack of a watched call, with the variables of the user's frames.

Every frame is noted anew at every call, since a callee can change what its callers hold.
"""

from __future__ import annotations

import inspect
import sys
import threading
from dataclasses import dataclass
from enum import IntEnum, auto
from types import CodeType, FrameType, FunctionType, ModuleType

from saferepr._base import _torch
from saferepr._base.places import Owner, owner_of
from saferepr._watch.recorder.notes import Noter
from saferepr._watch.recorder.slots import VariableReader

# These are all that is noted of a library's frame, whose training loop may be the only one.
STEP_NAMES = ("epoch", "step", "global_step", "batch_idx", "iteration")

_MOST_PLANS = 20_000
_DEFINITIONS = (ModuleType, type, FunctionType)


@dataclass(slots=True, eq=False)
class NotedFrame:
    code: CodeType
    offset: int
    names: list[str]
    notes: list[object]
    globals: dict[str, object] | None


@dataclass(slots=True, eq=False)
class NotedModuleCall:
    module: object
    args: object
    kwargs: object
    inner_frames: int  # This many of the noted frames lie inside it.


@dataclass(slots=True, eq=False)
class NotedStack:
    frames: list[NotedFrame]  # The innermost comes first.
    module_calls: list[NotedModuleCall]  # These are the outermost and the innermost.
    in_checkpoint: bool = False


class Role(IntEnum):
    """`stack.h` has the same, in the same order. It reads them as integers, which runs no code."""

    HIDDEN = auto()
    SHOWN = auto()
    MODULE_CALL = auto()
    CHECKPOINT = auto()
    LAUNCHER = auto()
    WAITS_FOR_BACKWARD = auto()


@dataclass(frozen=True, slots=True)
class FramePlan:
    """What to note of the frames that run one piece of code."""

    code: CodeType
    role: Role
    variables: VariableReader
    module_globals: dict[str, object] | None


def plan_for(frame: FrameType) -> FramePlan:
    code, namespace = frame.f_code, frame.f_globals
    owner, role, variables = owner_of(code.co_filename), Role.SHOWN, VariableReader([])
    if code is _torch.MODULE_CALL:
        role = Role.MODULE_CALL
        variables = VariableReader.of_function(code, ("self", "args", "kwargs"))
    elif namespace.get("__name__") == "torch.utils.checkpoint":
        role = Role.CHECKPOINT
    elif code.co_name == _torch.RUN_BACKWARD:
        role = Role.WAITS_FOR_BACKWARD
    elif owner is Owner.LAUNCHER:
        role = Role.LAUNCHER
    elif owner is Owner.LIBRARY:
        variables = VariableReader.of_function(code, STEP_NAMES)
    elif owner is not Owner.USER:
        role = Role.HIDDEN
    elif code.co_flags & inspect.CO_OPTIMIZED:
        variables = VariableReader.of_function(code)
    elif code.co_name == "<module>":
        data = [n for n in code.co_names if not issubclass(type(namespace.get(n)), _DEFINITIONS)]
        variables = VariableReader([name for name in data if not name.startswith("__")])
    module = sys.modules.get(namespace.get("__name__", ""))
    return FramePlan(code, role, variables, getattr(module, "__dict__", None))


class StackNoter:
    def __init__(self, noter: Noter, keeps_any_globals: bool = False) -> None:
        """Only a module's globals are kept by default: any others must be free to go."""
        self._noter, self._keeps_any_globals = noter, keeps_any_globals
        self._plans: dict[int, FramePlan] = {}  # They go by id, since hashing code is slow.

    def note(self, caller: FrameType | None, in_backward: bool) -> NotedStack:
        frames: list[NotedFrame] = []
        module_calls: list[tuple[FrameType, int]] = []
        in_checkpoint = False
        for frame in (caller, _waiting_for_backward() if in_backward else None):
            while frame is not None and (plan := self._plan(frame)).role is not Role.LAUNCHER:
                if plan.role is Role.SHOWN:
                    frames.append(self._note_frame(frame, plan))
                elif plan.role is Role.MODULE_CALL and plan.variables.names:
                    module_calls.append((frame, len(frames)))
                in_checkpoint |= plan.role is Role.CHECKPOINT
                frame = frame.f_back
        ends = module_calls[-1:] + module_calls[:-1][:1]
        return NotedStack(frames, [self._note_module_call(*end) for end in ends], in_checkpoint)

    def _plan(self, frame: FrameType) -> FramePlan:
        if (plan := self._plans.get(id(frame.f_code))) is None:
            if len(self._plans) > _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[id(frame.f_code)] = plan_for(frame)
        return plan

    def _note_frame(self, frame: FrameType, plan: FramePlan) -> NotedFrame:
        is_kept = self._keeps_any_globals or frame.f_globals is plan.module_globals
        notes = self._noter.note_all(plan.variables.read(frame))
        namespace = frame.f_globals if is_kept else None
        return NotedFrame(plan.code, frame.f_lasti, plan.variables.names, notes, namespace)

    def _note_module_call(self, frame: FrameType, inner_frames: int) -> NotedModuleCall:
        module, args, kwargs = self._noter.note_all(self._plan(frame).variables.read(frame))
        return NotedModuleCall(module, args, kwargs, inner_frames)


def _waiting_for_backward() -> FrameType | None:
    """Autograd's threads have no stack: this is that of the one thread that waits for them."""
    tops = sys._current_frames()
    del tops[threading.get_ident()]  # Otherwise this very frame would be in a cycle.
    waiting = [top for top in tops.values() if top.f_code.co_name == _torch.RUN_BACKWARD]
    return waiting[0] if len(waiting) == 1 else None
