"""Runs a start again for a person, and stops before the culprit's statement and at its error."""

from __future__ import annotations

import bdb
import contextlib
import io
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType, TracebackType
from typing import Any, Protocol

from torch.overrides import TorchFunctionMode, handle_torch_function

from saferepr._base.hooking.untraced import untraced
from saferepr._base.places import Location, short_path
from saferepr._base.state import session
from saferepr._base.text import say
from saferepr._inspect.diagnosis.target import of_traceback
from saferepr._inspect.evidence.bad_elements import Suspicion
from saferepr._replay.run.attempt import Attempt, Visit
from saferepr._replay.run.search import Search
from saferepr._replay.run.verdict import error_of, stack_of


class Stops(Protocol):
    """A debugger, or pdb. Call it through `untraced`."""

    def is_stopped(self) -> bool: ...

    def stop_at_next_line(self, frame: FrameType) -> None: ...

    def stop_on(self, error: BaseException, traceback: TracebackType) -> None: ...

    def stop_stepping(self) -> None: ...


class _Pauses:
    """Counts the pauses that a run passes, so that the next can stop at the right one."""

    def __init__(self) -> None:
        self._passed = 0
        self._latest: dict[tuple[int, CodeType], int] = {}

    def __call__(self) -> None:
        frame = sys._getframe(1)
        self._passed += 1
        self._latest[id(frame), frame.f_code] = self._passed

    def last_before(self, error: BaseException | None) -> int | None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error else []
        passed = (self._latest.get((id(frame), frame.f_code)) for frame in reversed(frames))
        return next(filter(None, passed), None)


class _StopAtBrokenRules(TorchFunctionMode):
    """Here every frame is still alive, and the user's code has had no chance to catch the error."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        super().__init__()
        self._on_error = on_error

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        try:
            return func(*args, **kwargs or {})
        except Exception as error:
            untraced(self._on_error, error)
            raise


class LiveReplay:
    def __init__(self, search: Search, found: Attempt, stops: Stops) -> None:
        self._search, self._found, self._stops = search, found, stops
        self._start = Location.of(found.start["location"])
        on_the_way = [at for at in stack_of(found) if at.is_users or at == self._start]
        self._places = list(dict.fromkeys(on_the_way)) or [self._start]
        self._attempt = found
        self._pauses_left: int | None = None
        self._shown: BaseException | None = None

    def run(self) -> None:
        self._pauses_left = untraced(self._count_pauses)
        self._attempt = untraced(self._search.fresh, self._found.start, self._found.cut)
        self._search.scratch.on_first_write = _tell_of_write
        self._attempt.run(Visit(self._places, self._pause, self._watched))
        error = self._attempt.error
        if isinstance(error, (bdb.BdbQuit, SystemExit)):
            return
        if error and error is not self._shown:
            untraced(self._stop_on, error)
        ending = f"with that {type(error).__name__}" if error else "without an error"
        if self._attempt.cut_short and not error:
            ending += (
                f"; it cannot go further, since {self._attempt.cut_short}, which was not saved"
            )
        say(f"saferepr: the replay has ended {ending}")

    def _count_pauses(self) -> int | None:
        """Up to the last one before the error. In a loop, that is the iteration that faults."""
        if self._places == [self._start]:
            return 1
        pauses, trial = _Pauses(), self._search.fresh(self._found.start, self._found.cut)
        with contextlib.redirect_stdout(io.StringIO()):
            trial.run(Visit(self._places, pauses, lambda run: run()))
        return pauses.last_before(error_of(trial))

    def _watched(self, run: Callable[[], None]) -> None:
        with _StopAtBrokenRules(self._on_error):
            try:
                run()
            finally:
                untraced(self._stops.stop_stepping)

    def _pause(self) -> None:
        if self._pauses_left and not untraced(self._stops.is_stopped):
            self._pauses_left -= 1
            if not self._pauses_left:
                untraced(self._stops.stop_at_next_line, sys._getframe(1))

    def _on_error(self, error: Exception) -> None:
        finding = self._attempt.inspector.latest
        if finding and finding.error is error and not self._stops.is_stopped():
            session.part(Suspicion).breach = finding.breach
            self._stop_on(error)

    def _stop_on(self, error: BaseException) -> None:
        self._shown = error
        if shown := _program_traceback(error):
            self._stops.stop_on(error.with_traceback(shown), shown)


def _tell_of_write(path: str, shadow: str) -> None:
    say(
        f"saferepr: {short_path(path)} is unchanged: a replay writes to a scratch folder, "
        f"so this went to {shadow}, which is removed when the replay ends"
    )


def _program_traceback(error: BaseException) -> TracebackType | None:
    """Without saferepr's frames, and the detours through torch that its modes cause."""
    rebuilt, is_detour = None, False
    for at in reversed(of_traceback(error.__traceback__).positions):
        was_detour, is_detour = is_detour, at.frame.f_code is handle_torch_function.__code__
        if not (is_detour or was_detour):
            rebuilt = TracebackType(rebuilt, at.frame, at.offset, at.location.line)
    return rebuilt
