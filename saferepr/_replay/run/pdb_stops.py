"""Makes pdb stop in a replay, with none of saferepr's frames on its stack."""

from __future__ import annotations

import pdb
import sys
from types import FrameType, TracebackType

from saferepr._base import _torch
from saferepr._base.places import Owner, owner_of

_HIDDEN = (Owner.SAFEREPR, Owner.LAUNCHER)


class PdbStops(pdb.Pdb):
    stays_at_the_end = False  # No real program waits behind pdb.

    def __init__(self) -> None:
        super().__init__(skip=_torch.MODE_PLUMBING)
        self._is_interacting = False

    def is_stopped(self) -> bool:
        return self._is_interacting

    def stop_at_next_line(self, frame: FrameType) -> None:
        self.set_trace(frame)
        self.set_next(frame)

    def set_stepinstr(self) -> None:
        """Wait for a line. From Python 3.13, `set_trace` would stop at the next instruction."""
        self.set_step()

    def stop_on(self, error: BaseException, traceback: TracebackType) -> None:
        sys.settrace(None)
        self.reset()
        self.interaction(None, traceback)
        if self.quitting:
            raise SystemExit

    def stop_stepping(self) -> None:
        sys.settrace(None)

    def is_stepping(self) -> bool:
        return False

    def interaction(self, frame: FrameType | None, traceback: TracebackType | None) -> None:
        self._is_interacting = True
        try:
            super().interaction(frame, traceback)
        finally:
            self._is_interacting = False

    def get_stack(
        self, f: FrameType | None, t: TracebackType | None
    ) -> tuple[list[tuple[FrameType, int]], int]:
        stack, current = super().get_stack(f, t)
        owners = [owner_of(frame.f_code.co_filename) for frame, _ in stack]
        first = max((n for n, owner in enumerate(owners) if owner is Owner.LAUNCHER), default=0)
        shown = [n for n in range(first, len(stack)) if owners[n] not in _HIDDEN]
        if f is None:  # At an error, the user's own line is the one to look at.
            current = max((n for n in shown if owners[n] is Owner.USER), default=current)
        return (
            ([stack[n] for n in shown], sum(n < current for n in shown))
            if shown
            else (stack, current)
        )
