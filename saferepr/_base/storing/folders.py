"""Where saferepr keeps what it saves unasked."""

from __future__ import annotations

import functools
import os
import stat
import sys
from pathlib import Path

from saferepr._base.interrupts import ignoring


def state_folder() -> Path:
    """The chosen folder, or the user's own, or a temporary one if that cannot be written."""
    if chosen := os.environ.get("SAFEREPR_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs  # It is slow to import, and `import saferepr` must not be.

    own = platformdirs.user_state_path("saferepr")
    return own if _can_be_written(own) else _temporary_folder()


def _can_be_written(folder: Path) -> bool:
    if not folder.is_absolute():  # The user has no home, so `~` was left as it is.
        return False
    nearest = next((each for each in (folder, *folder.parents) if os.path.exists(each)), folder)
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


@functools.cache
def _temporary_folder() -> Path:
    """A temporary folder that no other user can write in, since a replay runs a file's code."""
    import tempfile

    if sys.platform == "win32":  # There each user has a temporary folder of their own.
        return Path(tempfile.gettempdir(), "saferepr")
    folder = Path(tempfile.gettempdir(), f"saferepr-user-{os.getuid()}")
    with ignoring(FileExistsError):
        folder.mkdir(mode=0o700)
    found = folder.lstat()
    if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
        return folder
    return Path(tempfile.mkdtemp(prefix=f"{folder.name}-"))


def cache_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("saferepr")
