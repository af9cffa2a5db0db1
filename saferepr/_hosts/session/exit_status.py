"""Keeps a program from exiting with 0 after saferepr has spared one of its prints an error.

No hook can set Python's exit status, and `os._exit` would lose what files have yet to write. But
Python exits with 120 if its last flush of `sys.stderr` fails.
"""

from __future__ import annotations

import multiprocessing
import sys
from typing import Any

from saferepr._base.interrupts import ignoring
from saferepr._base.state import session
from saferepr._base.text import say


class _Debt:
    is_owed = False


class _FailsAtTheLastFlush:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return False if name == "closed" else getattr(self._stream, name)

    def flush(self) -> None:
        with ignoring(Exception):  # It may be closed or gone.
            self._stream.flush()
        if sys.is_finalizing():
            raise OSError("this gives the exit status")


def may_hide_error() -> bool:
    """Whether a print may be spared its error, at the price of the exit status."""
    if multiprocessing.parent_process():  # A pool learns of a failure only by its error.
        return False
    session.part(_Debt).is_owed = True
    return True


def settle() -> None:
    """Spoil the status at exit, unless an uncaught error has done so."""
    if session.part(_Debt).is_owed and not hasattr(sys, "last_value"):
        say(
            "\nsaferepr ends this program with status 120, since it printed a tensor of the "
            "dead device, where torch would have raised the error."
        )
        sys.stderr = _FailsAtTheLastFlush(sys.stderr)
