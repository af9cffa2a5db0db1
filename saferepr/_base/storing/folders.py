"""Where saferepr keeps what it saves unasked."""

from __future__ import annotations

import os
from pathlib import Path


def state_folder() -> Path:
    if chosen := os.environ.get("SAFEREPR_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs  # It is slow to import, and `import saferepr` must not be.

    return platformdirs.user_state_path("saferepr")


def cache_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("saferepr")
