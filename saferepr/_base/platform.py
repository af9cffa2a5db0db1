"""What differs between the platforms that CUDA runs on."""

from __future__ import annotations

import os
import sys


def may_export_memory() -> bool:
    """Whether GPU memory may be shared with another process, which zeroes it on Windows and WSL.

    See pytorch/pytorch issues 156618, 136200, 84994 and 112340.
    """
    return sys.platform != "win32" and not os.path.exists("/dev/dxg")
