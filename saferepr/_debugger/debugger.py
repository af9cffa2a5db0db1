"""debugpy and PyCharm's pydevd. Every private name of theirs is used here, and nowhere else."""

from __future__ import annotations

import builtins
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

import saferepr
from saferepr._contain import contained
from saferepr._errors import SafereprError
from saferepr._patches import Patches
from saferepr._places import PACKAGE, Owner, owner_of
from saferepr._session import installation
from saferepr._state import Attendants, session
from saferepr._text import say
from saferepr._untraced import after_import, untraced

_EVALUATORS = ("evaluate_expression", "console_exec")
_HIDDEN_NAME = "<saferepr>"

_patches = Patches()


class _Debugging:
    def __init__(self) -> None:
        self.errors_by_stopped_thread: dict[int, BaseException | None] = {}
        self.started_late = False


def started_late() -> bool:
    """Whether CUDA had started first, so that there may be no marks before the fault."""
    return session.part(_Debugging).started_late


def _debugger() -> Any:
    constants = sys.modules.get("_pydevd_bundle.pydevd_constants")
    holder = getattr(constants, "GlobalDebuggerHolder", None) or getattr(
        sys.modules.get("_pydevd_bundle.pydevd_comm"), "GlobalDebuggerHolder", None
    )
    return getattr(holder, "global_dbg", None)


def is_attached() -> bool:
    debugger = _debugger()
    return debugger is not None and getattr(debugger, "is_attached", lambda: True)()


def on_loaded(debugger_class: type) -> None:
    """The plugin calls it. Jupyter loads the debugger in every kernel, so this starts nothing."""
    _patches.wrap(debugger_class, "__init__", _starting_saferepr)
    _patches.wrap(debugger_class, "do_wait_suspend", _preparing_each_stop)


def _starting_saferepr(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def init(*args: object, **kwargs: object) -> None:
        initialise(*args, **kwargs)
        with contained("the debugger plugin"):
            _start()

    return init


def _preparing_each_stop(suspend: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(suspend)
    def do_wait_suspend(
        debugger: object,
        thread: object,
        frame: FrameType,
        event: str,
        arg: Any,
        *args: object,
        **kwargs: object,
    ) -> object:
        with _at_stop(frame, arg[1] if event == "exception" and arg else None):
            return suspend(debugger, thread, frame, event, arg, *args, **kwargs)

    return do_wait_suspend


def start_in_running_debugger() -> None:
    """For an editor that brings saferepr into a session that has begun without it."""
    if (debugger := _debugger()) is not None and not installation.is_off():
        on_loaded(type(debugger))
        _start()


@functools.cache
def _start() -> None:
    _hide_the_package()
    session.has_debugger = True
    cuda = sys.modules.get("torch.cuda")
    is_running = bool(cuda and cuda.is_initialized())
    session.part(_Debugging).started_late = is_running and not session.settings.mode
    after_import("torch", _add_providers)
    try:
        installation.install(None, None, None, asked=False)
    except SafereprError as error:
        say(f"saferepr: {error}")
        installation.install(installation.mode_for_debugging(), None, None, asked=False)


def _add_providers(torch: object) -> None:
    with contained("the variables view"):
        from _pydevd_bundle import pydevd_vars, pydevd_xml

        from saferepr._debugger import variables_view
        from saferepr._render.children import Text

        handler = pydevd_xml._TYPE_RESOLVE_HANDLER
        if not handler._initialized:
            handler._initialize()
        # The first that can provide wins, and PyCharm has one of its own for tensors.
        handler._str_providers.insert(0, variables_view.Lines())
        handler._resolve_providers.insert(0, variables_view.Children())
        handler._type_to_str_provider_cache.clear()
        handler._type_to_resolver_cache.clear()
        handler._default_type_map.insert(0, (Text, None))  # It has no children.
        converters = getattr(pydevd_vars, "TYPE_TO_XML_CONVERTERS", {})
        if "Tensor" in converters:  # These serve PyCharm's View as Array.
            converters["Tensor"] = converters["Parameter"] = variables_view.on_cpu(
                converters["Tensor"]
            )
            with suppress(ImportError):
                from _pydevd_bundle import pydevd_tables

                _patches.wrap(pydevd_tables, "pydevd_vars", variables_view.EvaluatingOnCpu)


@contextmanager
def _at_stop(frame: FrameType, error: BaseException | None) -> Iterator[None]:
    thread, errors = threading.get_ident(), session.part(_Debugging).errors_by_stopped_thread
    outer = errors.get(thread)
    with ExitStack() as undo:
        errors[thread] = error or outer
        undo.callback(errors.__setitem__, thread, outer)
        session.part(Attendants).add(undo)
        undo.callback(session.part(Attendants).discard, undo)
        if "torch" in sys.modules and session.settings.mode:
            if not hasattr(builtins, "saferepr"):  # With this, the console needs no import.
                (for_console := Patches()).set(builtins, "saferepr", saferepr)
                undo.callback(for_console.undo)
            with contained("the debugger's fault entry"):
                from saferepr._debugger.fault_entry import add_fault_entry

                untraced(add_fault_entry, frame, error, undo)
        yield


def _debugger_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if owner_of(frame.f_code.co_filename) is Owner.LAUNCHER:
            yield frame
        frame = frame.f_back


def selected_frame() -> FrameType | None:
    """The frame in which the debugger is evaluating the expression that has led here."""
    for frame in _debugger_frames():
        if frame.f_code.co_name in _EVALUATORS and isinstance(
            found := frame.f_locals.get("frame"), FrameType
        ):
            return found
    return None


def stopped_on() -> BaseException | None:
    """The exception at which this thread is suspended."""
    if threading.get_ident() in (errors := session.part(_Debugging).errors_by_stopped_thread):
        return errors[threading.get_ident()]
    for frame in _debugger_frames():  # This stop began before saferepr was there.
        if frame.f_code.co_name == "do_wait_suspend" and frame.f_locals.get("event") == "exception":
            error: BaseException = frame.f_locals["arg"][1]
            return error
    return None


def path_in_editor(file: str) -> str:
    mapper = getattr(sys.modules.get("pydevd_file_utils"), "map_file_to_client", None)
    return str(mapper(file)[0]) if mapper else file


def _hide_the_package() -> None:
    """Debuggers hide files by their base names, so they are told that ours all have the same."""
    import pydevd_file_utils
    from _pydevd_bundle import pydevd_dont_trace_files as files

    files.DONT_TRACE[_HIDDEN_NAME] = files.PYDEV_FILE
    for file in map(str, Path(PACKAGE).rglob("*.py")):
        absolute, real, _ = pydevd_file_utils.get_abs_path_real_path_and_base_from_file(file)
        for spelling in (file, absolute, real):
            pydevd_file_utils.NORM_PATHS_AND_BASE_CONTAINER[spelling] = absolute, real, _HIDDEN_NAME


def has_breakpoints() -> bool:
    return any(_debugger().breakpoints.values())


def pause_caller() -> Callable[[], None]:
    """A function that makes the debugger stop at its caller's next line."""
    from saferepr._debugger.pause import pause_with

    return pause_with(_step_from)


def _step_from(frame: FrameType) -> None:
    from _pydevd_bundle.pydevd_additional_thread_info import set_additional_thread_info
    from _pydevd_bundle.pydevd_comm_constants import CMD_STEP_OVER

    info = set_additional_thread_info(threading.current_thread())
    info.pydev_step_cmd, info.pydev_step_stop = CMD_STEP_OVER, frame
    with suppress(AttributeError):  # Only debugpy has these.
        info.pydev_original_step_cmd = CMD_STEP_OVER
        info.update_stepping_info()
        if monitoring := sys.modules["pydevd"].pydevd_sys_monitoring:
            monitoring.update_monitor_events(suspend_requested=True)
    _debugger().set_trace_for_frame_and_parents(*_thread_and(frame))
    if sys.version_info >= (3, 12) and sys.monitoring.get_tool(tool := sys.monitoring.DEBUGGER_ID):
        events = sys.monitoring.get_local_events(tool, frame.f_code) | sys.monitoring.events.LINE
        sys.monitoring.set_local_events(tool, frame.f_code, events)
        sys.monitoring.restart_events()


def _thread_and(frame: FrameType) -> tuple[Any, ...]:
    return (threading.get_ident(), frame) if hasattr(_debugger(), "is_attached") else (frame,)


def stop_after(error: BaseException, traceback: TracebackType, show_libraries: bool) -> None:
    """A post-mortem stop at the last frame of `traceback`. It needs no exception filter."""
    debugger, frames = _debugger(), []
    entry: TracebackType | None = traceback
    while entry is not None:
        frames.append(entry.tb_frame)
        entry = entry.tb_next
    if show_libraries and hasattr(debugger, "set_use_libraries_filter"):
        debugger.set_use_libraries_filter(False)
    stop = (
        getattr(debugger, "do_stop_on_unhandled_exception", None)
        or debugger.stop_on_unhandled_exception
    )
    by_id = {id(frame): frame for frame in frames}
    untraced(stop, threading.current_thread(), frames[-1], by_id, (type(error), error, traceback))
