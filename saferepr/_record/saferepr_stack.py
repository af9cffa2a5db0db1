"""Notes the Python stack of a watched call, with the variables of the user's frames."""

from __future__ import annotations

import dis
import inspect
import sys
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from saferepr import _torch
from saferepr._device.interface import Pages
from saferepr._places import Owner, has_graph, owner_of
from saferepr._record.saferepr_notes import hold_all, note_all
from saferepr._record.saferepr_slots import reader_by_name, reader_of
from saferepr._saferepr_untraced import untraced

# All that is noted of a library's frame, whose training loop may be the only one there is.
STEP_NAMES = ("epoch", "step", "global_step", "batch_idx", "iteration")

_SKIP, _PLACE, _VARIABLES, _MODULE_CALL, _STOP = range(5)
_SHOWN = (_VARIABLES, _PLACE)
_MOST_PLANS = 20_000
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

# Code and offset; with variables, also their names and notes, and its module's globals.
NotedFrame = tuple[Any, ...]
# Innermost first. A module's call is the list of the notes of the module, args and kwargs.
NotedStack = list["NotedFrame | list[Any] | _Callers"]
# The role, the code, the names of its variables, their reader, its module's globals, whether its
# callers stand still, and whether every line of it is the user's.
_Plan = tuple[int, CodeType, list[str], Any, dict[str, Any] | None, bool, bool]

_plans: dict[int, _Plan] = {}  # by id, since hashing code is slow
_backward: tuple[int, NotedStack] = -1, []
_backward_place: tuple[int, NotedStack] = -1, []


class _Callers:
    """The stack outside a frame, which is noted once, with that frame's first noted call.

    It is kept as the frame's trace function: nothing else lives exactly as long as the frame does.
    """

    __slots__ = ("stack", "start")
    stack: NotedStack
    start: int

    def __call__(self, frame: FrameType, event: str, arg: object) -> None:
        return None


def _may_change_callers(code: CodeType, namespace: dict[str, Any]) -> bool:
    """By being resumed from elsewhere, or by setting their variables, here or in a helper."""
    named = [namespace.get(name) for name in code.co_names]
    helpers = [value.__code__ for value in named if type(value) is FunctionType]
    return bool(code.co_flags & _RESUMABLE) or any(
        step.opname == "STORE_GLOBAL"
        or (step.opname == "STORE_DEREF" and step.argval in each.co_freevars)
        for each in (code, *helpers)
        if each.co_filename == code.co_filename
        for step in dis.get_instructions(each)
    )


def _plan(frame: FrameType) -> _Plan:
    code, namespace, role = frame.f_code, frame.f_globals, _SKIP
    names: list[str] = []
    reader: Any = None
    owner = owner_of(code.co_filename)
    if code is _torch.MODULE_CALL:
        role, (names, reader) = _MODULE_CALL, reader_of(code, ("self", "args", "kwargs"))
    elif owner is Owner.LAUNCHER:
        role = _STOP
    elif owner is Owner.LIBRARY and set(STEP_NAMES) & set(code.co_varnames):
        role, (names, reader) = _VARIABLES, reader_of(code, STEP_NAMES)
    elif owner is Owner.USER and code.co_flags & inspect.CO_OPTIMIZED:
        role, (names, reader) = _VARIABLES, reader_of(code)
    elif owner is Owner.USER and code.co_name == "<module>":
        constant = (ModuleType, type, FunctionType)
        names = [n for n in code.co_names if not issubclass(type(namespace.get(n)), constant)]
        names = [name for name in names if not name.startswith("__")]
        role, reader = _VARIABLES, reader_by_name(names)
    elif owner in (Owner.USER, Owner.LIBRARY):
        role = _PLACE
    home = getattr(sys.modules.get(namespace.get("__name__", "")), "__dict__", None)
    still = role in (_MODULE_CALL, _VARIABLES) and not _may_change_callers(code, namespace)
    if len(_plans) > _MOST_PLANS:
        _plans.clear()
    is_users = owner is Owner.USER and not has_graph(code)
    plan = _plans[id(code)] = role, code, names, reader, home, still, is_users
    return plan


def note_stack(frame: FrameType | None, pages: Pages, hold: bool = False) -> NotedStack:
    """With `hold` the objects themselves are kept, for an error that is about to be raised."""
    note = hold_all if hold else note_all
    stack: NotedStack = []
    while frame is not None:
        plan = _plans.get(id(frame.f_code)) or untraced(_plan, frame)
        if (role := plan[0]) == _SKIP:
            pass
        elif role == _PLACE:
            stack.append((plan[1], frame.f_lasti))
        elif role == _STOP:
            break
        else:
            _, code, names, read, home, still, _ = plan
            if role == _VARIABLES:
                namespace = frame.f_globals  # any but a module's must be free to go
                kept = namespace if namespace is home or hold else None
                stack.append((code, frame.f_lasti, names, note(read(frame), pages), kept))
            if still and not hold:
                callers: Any = frame.f_trace
                if type(callers) is _Callers:
                    stack.append(callers)
                    break
                if callers is None:
                    frame.f_trace = callers = _Callers()
                    callers.stack, callers.start = stack, len(stack)
            if role == _MODULE_CALL:
                stack.append(note(read(frame), pages))
        frame = frame.f_back
    return stack


def note_place(frame: FrameType | None, task: int = -1) -> NotedStack:
    """Only what tells the user's line: no variables, and no frame outside that line's."""
    global _backward_place
    stack: NotedStack = []
    while frame is not None:
        plan = _plans.get(id(frame.f_code)) or untraced(_plan, frame)
        if (role := plan[0]) in _SHOWN:
            stack.append((plan[1], frame.f_lasti))
            if plan[6]:
                return stack
        elif role == _STOP:
            break
        frame = frame.f_back
    if task < 0:
        return stack
    if (outer := _backward_place)[0] != task:
        outer = _backward_place = task, note_place(_waiting_for_backward())
    return stack + outer[1] if stack else outer[1]


def note_backward(task: int, pages: Pages, hold: bool = False) -> NotedStack:
    global _backward
    if _backward[0] == task and not hold:
        return _backward[1]
    noted = note_stack(_waiting_for_backward(), pages, hold)
    if not hold:
        _backward = task, noted
    return noted


def _waiting_for_backward() -> FrameType | None:
    """Autograd's threads have no stack: this is that of the one thread that waits for them."""
    tops = sys._current_frames()
    waiting = [top for top in tops.values() if top.f_code.co_name == _torch.RUN_BACKWARD]
    tops.clear()  # it holds this very frame
    return waiting[0] if len(waiting) == 1 else None


def outermost_first(stack: NotedStack) -> list[NotedFrame | list[Any]]:
    """The frames and module calls of `stack`, with those that it shares with earlier calls."""
    entries: list[NotedFrame | list[Any]] = []
    waiting = stack[::-1]
    while waiting:
        if isinstance(entry := waiting.pop(), _Callers):
            waiting += entry.stack[entry.start :][::-1]
        else:
            entries.append(entry)
    return entries[::-1]
