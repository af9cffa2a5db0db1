"""Notes the Python stack of a watched call, with the variables of the user's frames."""

from __future__ import annotations

import inspect
import sys
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from saferepr import _torch
from saferepr._places import Owner, owner_of
from saferepr._record.saferepr_notes import Held, note_all
from saferepr._record.saferepr_slots import Slots
from saferepr._saferepr_untraced import untraced

# All that is noted of a library's frame, whose training loop may be the only one there is.
STEP_NAMES = ("epoch", "step", "global_step", "batch_idx", "iteration")

_SKIP, _PLACE, _FUNCTION, _SCRIPT, _MODULE_CALL, _STOP = range(6)
_MOST_PLANS = 20_000

# Code, offset, then the names and notes of its variables, and its globals if they are a module's.
NotedFrame = tuple[CodeType, int, Any, Any, dict[str, Any] | None]
# How many noted frames lie inside the call, then the notes of the module, args and kwargs.
NotedModule = tuple[int, list[Any]]
NotedStack = tuple[list[NotedFrame], list[NotedModule]]  # both innermost first

_plans: dict[int, tuple[int, Any, CodeType]] = {}  # by id, since hashing code is slow
_backward: tuple[int, NotedStack] = (-1, ([], []))


def _plan(frame: FrameType) -> tuple[int, Any, CodeType]:
    code, role = frame.f_code, _SKIP
    reader: Any = None
    owner = owner_of(code.co_filename)
    if code is _torch.MODULE_CALL:
        role, reader = _MODULE_CALL, Slots(code, ("self", "args", "kwargs"))
    elif owner is Owner.LAUNCHER:
        role = _STOP
    elif owner is Owner.LIBRARY and set(STEP_NAMES) & set(code.co_varnames):
        role, reader = _FUNCTION, Slots(code, STEP_NAMES)
    elif owner is Owner.USER and code.co_flags & inspect.CO_OPTIMIZED:
        role, reader = _FUNCTION, Slots(code)
    elif owner is Owner.USER and code.co_name == "<module>":
        constant = (ModuleType, type, FunctionType)
        names = [n for n in code.co_names if not issubclass(type(frame.f_globals.get(n)), constant)]
        role, reader = _SCRIPT, [name for name in names if not name.startswith("__")]
    elif owner in (Owner.USER, Owner.LIBRARY):
        role = _PLACE
    if len(_plans) > _MOST_PLANS:
        _plans.clear()
    plan = _plans[id(code)] = role, reader, code
    return plan


def _hold_all(values: Any, _: object) -> list[Any]:
    return [Held(value) for value in values]


def note_stack(frame: FrameType | None, in_use: dict[int, int], hold: bool = False) -> NotedStack:
    """With `hold` the objects themselves are kept, for an error that is about to be raised."""
    note = _hold_all if hold else note_all
    frames: list[NotedFrame] = []
    calls = []
    while frame is not None:
        role, reader, code = _plans.get(id(frame.f_code)) or untraced(_plan, frame)
        if role == _SKIP:
            pass
        elif role == _PLACE:
            frames.append((code, frame.f_lasti, (), (), None))
        elif role == _MODULE_CALL:
            calls.append((len(frames), reader, frame))
        elif role in (_FUNCTION, _SCRIPT):
            namespace = frame.f_globals
            if role == _FUNCTION:
                variables = reader.read(frame)
            else:
                scope = frame.f_locals
                variables = {name: scope[name] for name in reader if name in scope}
            module = sys.modules.get(namespace.get("__name__", ""))
            # Any other globals must be free to go.
            kept = namespace if hold or getattr(module, "__dict__", None) is namespace else None
            frames.append(
                (code, frame.f_lasti, [*variables], note(variables.values(), in_use), kept)
            )
        elif role == _STOP:
            break
        frame = frame.f_back
    del calls[1:-1]
    modules = [(depth, note(reader.read(at).values(), in_use)) for depth, reader, at in calls]
    return frames, modules


def note_backward(task: int, in_use: dict[int, int], hold: bool = False) -> NotedStack:
    """Autograd's threads have no stack: this is that of the one thread that waits for them."""
    global _backward
    if _backward[0] == task and not hold:
        return _backward[1]
    tops = sys._current_frames()
    waiting = [top for top in tops.values() if top.f_code.co_name == _torch.RUN_BACKWARD]
    tops.clear()  # it holds this very frame
    noted = note_stack(waiting[0], in_use, hold) if len(waiting) == 1 else ([], [])
    if not hold:
        _backward = task, noted
    return noted
