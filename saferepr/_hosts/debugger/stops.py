"""Makes debugpy or PyCharm's pydevd stop in a replay."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from saferepr._base import _torch
from saferepr._base.hooking.patches import Patches
from saferepr._base.places import Owner, owner_of
from saferepr._hosts import debugger

# These are numbers of pydevd's protocol.
_NO_STEP, _STEP_INTO, _STEP_OVER, _RUNNING = -1, 107, 108, 1

_patches = Patches()


class DebuggerStops:
    stays_at_the_end = True

    def __init__(self) -> None:
        self._pydevd: Any = debugger.current()
        self._is_debugpy = hasattr(self._pydevd, "is_attached")
        modules = [sys.modules[name] for name in _torch.MODE_PLUMBING if name in sys.modules]
        debugger.hide(str(module.__file__) for module in modules)
        if not self._is_debugpy:
            _patches.wrap(type(self._pydevd), "do_wait_suspend", self._passing_own_frames)

    def _passing_own_frames(self, suspend: Callable[..., None]) -> Callable[..., None]:
        """A step off a frame's end makes PyCharm stop in its caller, even if that is hidden."""

        def do_wait_suspend(
            pydevd: object, thread: object, frame: FrameType, *args: object, **kwargs: object
        ) -> None:
            if owner_of(frame.f_code.co_filename) is not Owner.SAFEREPR:
                return suspend(pydevd, thread, frame, *args, **kwargs)
            _thread_info().pydev_state = _RUNNING
            return self._set_step(_STEP_INTO, None)

        return do_wait_suspend

    def is_stopped(self) -> bool:
        return debugger.is_stopped()

    def stop_at_next_line(self, frame: FrameType) -> None:
        self._show_code_of(frame)
        self._set_step(_STEP_OVER, frame)
        if monitoring := getattr(sys.modules["pydevd"], "pydevd_sys_monitoring", None):
            monitoring.update_monitor_events(suspend_requested=True)
        thread = [threading.get_ident()] if self._is_debugpy else []
        self._pydevd.set_trace_for_frame_and_parents(*thread, frame)
        if sys.version_info >= (3, 12):
            _ask_for_step_events(frame)

    def stop_stepping(self) -> None:
        """End the user's step, since whatever runs after the replayed code is saferepr's."""
        self._set_step(_NO_STEP, None)

    def is_stepping(self) -> bool:
        return bool(_thread_info().pydev_step_cmd != _NO_STEP)

    def _set_step(self, command: int, frame: FrameType | None) -> None:
        info = _thread_info()
        info.pydev_step_cmd, info.pydev_step_stop = command, frame
        if self._is_debugpy:
            info.pydev_original_step_cmd = command
            info.update_stepping_info()

    def stop_on(self, error: BaseException, traceback: TracebackType) -> None:
        """Stop at the last frame of `traceback`. It needs no exception filter."""
        frames = [traceback.tb_frame]
        entry = traceback
        while entry.tb_next:
            frames.append((entry := entry.tb_next).tb_frame)
        if all(owner_of(frame.f_code.co_filename) is not Owner.USER for frame in frames):
            self._show_code_of(frames[-1])
        name = (
            "do_stop_on_unhandled_exception" if self._is_debugpy else "stop_on_unhandled_exception"
        )
        by_id, details = {id(frame): frame for frame in frames}, (type(error), error, traceback)
        getattr(self._pydevd, name)(threading.current_thread(), frames[-1], by_id, details)

    def _show_code_of(self, frame: FrameType) -> None:
        """Lift `justMyCode` for a library's frame, whose replay would have nothing to show."""
        if self._is_debugpy and owner_of(frame.f_code.co_filename) is not Owner.USER:
            self._pydevd.set_use_libraries_filter(False)


def _thread_info() -> Any:
    from _pydevd_bundle.pydevd_additional_thread_info import set_additional_thread_info

    return set_additional_thread_info(threading.current_thread())


if sys.version_info >= (3, 12):

    def _ask_for_step_events(frame: FrameType) -> None:
        """PyCharm asks for them only as a frame starts. It needs the return to step off the end."""
        if sys.monitoring.get_tool(tool := sys.monitoring.DEBUGGER_ID):
            events = sys.monitoring.get_local_events(tool, frame.f_code)
            events |= sys.monitoring.events.LINE | sys.monitoring.events.PY_RETURN
            sys.monitoring.set_local_events(tool, frame.f_code, events)
            sys.monitoring.restart_events()
