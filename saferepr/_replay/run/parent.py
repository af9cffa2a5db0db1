"""Lets a replay notice that the process which started it has ended."""

from __future__ import annotations

import os
import sys
import time

# On Windows a virtual environment's Python is only a launcher, and is not the one that matters.
PARENT = "_SAFEREPR_PARENT"


class Parent:
    def __init__(self) -> None:
        if sys.platform == "win32":
            import _winapi

            number = int(os.environ.get(PARENT) or os.getppid())
            self._handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, number)
        else:
            self._number = os.getppid()

    def wait_for_end(self) -> None:
        if sys.platform == "win32":  # There an orphan keeps its parent's number.
            import _winapi

            _winapi.WaitForSingleObject(self._handle, _winapi.INFINITE)
        else:
            while os.getppid() == self._number:
                time.sleep(0.2)
