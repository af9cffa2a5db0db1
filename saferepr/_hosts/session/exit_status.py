"""Keeps a program from exiting with 0 after saferepr has spared one of its prints an error.

No hook can set Python's exit status, and `os._exit` would lose what files have yet to write. But
Python exits with 120 if its last flush of `sys.stderr` fails, and a forked worker with 1.
"""

from __future__ import annotations

import multiprocessing
import sys
import threading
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
        if sys.is_finalizing() or sys._getframe(1).f_code.co_name == "_flush_std_streams":
            raise SystemExit(1)


def owe_failure() -> None:
    if not (debt := session.part(_Debt)).is_owed:
        debt.is_owed = True
        if multiprocessing.parent_process():  # A forked worker runs only these exit hooks.
            with ignoring(RuntimeError):  # It is exiting already.
                vars(threading)["_register_atexit"](settle)


def settle() -> None:
    """Call it at exit. After an uncaught error, the status is not 0 anyway."""
    debt = session.part(_Debt)
    if debt.is_owed and not hasattr(sys, "last_value"):
        debt.is_owed = False
        say(
            "saferepr: the program printed a tensor of the dead device, which raises an error "
            "without saferepr, so it does not exit with status 0"
        )
        sys.stderr = _FailsAtTheLastFlush(sys.stderr)
