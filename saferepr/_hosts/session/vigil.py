"""Reports a fault that the program has caught and outlived, as a server does."""

from __future__ import annotations

import time

from saferepr._base.state import Attendants, session
from saferepr._base.threads import errors_being_handled
from saferepr._hosts.session import reporter
from saferepr._inspect.diagnosis.target import device_error
from saferepr._watch.device import devices

# An error that is on its way up the stack gets this long to be reported under its traceback.
_GRACE_SECONDS = 2.0


class Vigil:
    def __init__(self) -> None:
        self._due: float | None = None
        self._is_over = False

    def look(self) -> None:
        """Report if it is time. This runs on the background thread, and asks no device."""
        if self._is_over or not devices.any_known_dead():
            return
        if self._due is None or session.part(Attendants):
            self._due = time.monotonic() + _GRACE_SECONDS
        elif time.monotonic() >= self._due:
            self._is_over = True
            reporter.report(_error_being_handled(), is_unprompted=True)


def _error_being_handled() -> BaseException | None:
    return next(filter(device_error, errors_being_handled()), None)
