"""Where saferepr keeps what it saves unasked."""

from __future__ import annotations

import os
from pathlib import Path


def state_folder() -> Path:
    if chosen := os.environ.get("SAFEREPR_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs  # It is slow to import, and a healthy program never needs it.

    return platformdirs.user_state_path("saferepr")
