"""Notes the Python stack of a watched call, with the variables of the user's frames.

Every frame is noted anew at every call, since a callee can change what its callers hold.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import weakref
from dataclasses import dataclass
from enum import IntEnum, auto
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from saferepr._base import _torch
from saferepr._base.places import Owner, owner_of
from saferepr._base.threads import top_frames
from saferepr._base.walking import is_a
from saferepr._watch.recorder.notes import Noter
from saferepr._watch.recorder.slots import VariableReader

# These are all that is noted of a library's frame, whose training loop may be the only one.
STEP_NAMES = ("epoch", "step", "global_step", "batch_idx", "iteration")

MOST_FRAMES = 200  # In a deep recursion, the outer ones are left out.
_MOST_PLANS = 20_000
_LITERALS = frozenset(map(id, (bool, int, float, complex, str, bytes, slice, type(...))))
_DEFINITIONS = (ModuleType, type, FunctionType)


class NotedCode:
    """Code that is free to go, with the graphs that Dynamo has hung on it. A copy stays."""

    __slots__ = ("_copy", "original")

    def __init__(self, code: CodeType) -> None:
        self.original, self._copy = weakref.ref(code), _copy_of(code)

    def get(self) -> CodeType:
        return self.original() or self._copy


def _copy_of(constant: Any) -> Any:
    """A copy that refers to nothing of the user's. Dynamo's code has any object as a constant."""
    if (cls := type(constant)) is CodeType:
        return constant.replace(co_consts=_copy_of(constant.co_consts))
    if cls is tuple or cls is frozenset:
        return cls(map(_copy_of, constant))
    return constant if id(cls) in _LITERALS else None


@dataclass(slots=True, eq=False)
class NotedFrame:
    code: NotedCode | CodeType
    offset: int
    names: list[str]
    notes: list[object]
    # Only the guard's error keeps the globals themselves. Otherwise their module stands for them.
    globals: weakref.ref[ModuleType] | dict[str, object] | None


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
    """What a frame means to a call. `stack.h` has the same roles, and reads them as integers."""

    HIDDEN = auto()
    SHOWN = auto()
    MODULE_CALL = auto()
    CHECKPOINT = auto()
    LAUNCHER = auto()
    WAITS_FOR_BACKWARD = auto()


@dataclass(frozen=True, slots=True)
class FramePlan:
    """What to note of the frames that run one piece of code."""

    code: NotedCode
    role: Role
    variables: VariableReader
    module: weakref.ref[ModuleType] | None = None
    globals_id: int = 0  # A frame whose globals have this id runs in that module.


def namespace_of(module: ModuleType) -> dict[str, object]:
    """A module's globals. `vars` would make a lazy module load itself."""
    namespace: dict[str, object] = vars(ModuleType)["__dict__"].__get__(module)
    return namespace


def plan_for(frame: FrameType) -> FramePlan:
    code, look_up = frame.f_code, functools.partial(dict.get, frame.f_globals)
    module_name = name if type(name := look_up("__name__")) is str else ""
    owner, role, variables = owner_of(code.co_filename), Role.SHOWN, VariableReader([])
    if code is _torch.MODULE_CALL:
        role = Role.MODULE_CALL
        variables = VariableReader.of_function(code, ("self", "args", "kwargs"))
    elif module_name == "torch.utils.checkpoint":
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
        data = [name for name in code.co_names if not is_a(look_up(name), *_DEFINITIONS)]
        variables = VariableReader([name for name in data if not name.startswith("__")])
    if not is_a(module := sys.modules.get(module_name), ModuleType) or module is None:
        return FramePlan(NotedCode(code), role, variables)
    globals_id = id(namespace_of(module))
    return FramePlan(NotedCode(code), role, variables, weakref.ref(module), globals_id)


class StackNoter:
    def __init__(self, noter: Noter, holds_globals: bool = False) -> None:
        self._noter, self._holds_globals = noter, holds_globals
        self._plans: dict[int, FramePlan] = {}  # They go by id, since hashing code is slow.

    def note(self, caller: FrameType | None, in_backward: bool) -> NotedStack:
        frames: list[NotedFrame] = []
        module_calls: list[tuple[FrameType, int]] = []
        in_checkpoint = False
        for frame in (caller, _waiting_for_backward() if in_backward else None):
            while frame is not None and (plan := self._plan(frame)).role is not Role.LAUNCHER:
                if len(frames) == MOST_FRAMES:  # The outermost call of a module is not known.
                    module_calls = []
                    break
                if plan.role is Role.SHOWN:
                    frames.append(self._note_frame(frame, plan))
                elif plan.role is Role.MODULE_CALL and plan.variables.names:
                    module_calls.append((frame, len(frames)))
                in_checkpoint |= plan.role is Role.CHECKPOINT
                frame = frame.f_back
        ends = module_calls[-1:] + module_calls[:-1][:1]
        return NotedStack(frames, [self._note_module_call(*end) for end in ends], in_checkpoint)

    def _plan(self, frame: FrameType) -> FramePlan:
        plan = self._plans.get(id(frame.f_code))
        if plan is None or plan.code.original() is not frame.f_code:
            if len(self._plans) > _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[id(frame.f_code)] = plan_for(frame)
        return plan

    def _note_frame(self, frame: FrameType, plan: FramePlan) -> NotedFrame:
        notes = self._noter.note_all(plan.variables.read(frame))
        module = plan.module if id(frame.f_globals) == plan.globals_id else None
        namespace = frame.f_globals if self._holds_globals else module
        return NotedFrame(plan.code, frame.f_lasti, plan.variables.names, notes, namespace)

    def _note_module_call(self, frame: FrameType, inner_frames: int) -> NotedModuleCall:
        module, args, kwargs = self._noter.note_all(self._plan(frame).variables.read(frame))
        return NotedModuleCall(module, args, kwargs, inner_frames)


def _waiting_for_backward() -> FrameType | None:
    """The top frame of the one thread that waits for autograd, whose own threads have none."""
    tops = top_frames()
    del tops[threading.get_ident()]  # Otherwise this very frame would be in a cycle.
    waiting = [top for top in tops.values() if top.f_code.co_name == _torch.RUN_BACKWARD]
    return waiting[0] if len(waiting) == 1 else None
