"""The call that a replayed frame makes where it should stop. Debuggers do not see this file."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType

from saferepr._untraced import untraced


def pause_with(step_from: Callable[[FrameType], None]) -> Callable[[], None]:
    def pause() -> None:
        untraced(step_from, sys._getframe(1))

    return pause
