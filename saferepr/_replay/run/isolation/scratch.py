"""The scratch folder, which takes a replay's writes and serves its later reads."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import shutil
import traceback
from collections.abc import Callable
from typing import Any

# These may be opened for writing. /dev/stdout is not one, since it may stand for a user's log.
DEVICES = (os.devnull, "/dev/tty")

_LARGEST_COPY = 256 << 20  # A larger file that is appended to starts empty.
_HOUSEKEEPERS = ("importlib._bootstrap", "_frozen_importlib", "torch._inductor", "triton")
_FOLDER = 0o040000
_stat, _mkdir, _remove, _rmdir, _open = os.stat, os.mkdir, os.remove, os.rmdir, io.open


def _kind(path: str) -> int:
    """The type bits of what is at `path`; 0 if nothing is."""
    try:
        return _stat(path).st_mode & 0o170000
    except (OSError, ValueError):
        return 0


def exists(path: str) -> bool:
    return bool(_kind(path))


def remove_folder(folder: str) -> None:
    """Removes a folder even under the redirection, which takes `shutil.rmtree` away."""
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            (remove_folder if entry.is_dir(follow_symlinks=False) else _remove)(entry.path)
        _rmdir(folder)


def _holds_file(folder: str, status: os.stat_result) -> bool:
    return any(
        os.path.samestat(_stat(entry.path, follow_symlinks=False), status)
        or (entry.is_dir(follow_symlinks=False) and _holds_file(entry.path, status))
        for entry in list(os.scandir(folder))
    )


def _is_housekeeping() -> bool:
    """Whether a library is setting itself up, or torch is seeing to its caches."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return any(str(module).startswith(_HOUSEKEEPERS) for module in modules)


def is_device(path: object) -> bool:
    return isinstance(path, (str, bytes, os.PathLike)) and os.fsdecode(path) in DEVICES


class Scratch:
    def __init__(self, root: str) -> None:
        self.root = os.path.realpath(root)
        self.written: list[str] = []  # These are the paths that the replayed code has changed.
        self._has_files = False
        self.on_first_write: Callable[[str, str], None] = lambda real, shadow: None
        self._deleted: set[str] = set()

    def holds(self, path: Any) -> bool:
        """Whether this path or descriptor is of a file in the scratch folder."""
        if isinstance(path, int):
            return _holds_file(self.root, os.fstat(path))
        return (os.path.abspath(os.fsdecode(path)) + os.sep).startswith(self.root + os.sep)

    def _needs_no_shadow(self, path: Any) -> bool:
        return not isinstance(path, (str, bytes, os.PathLike)) or self.holds(path)

    def _paths(self, path: Any) -> tuple[str, str]:
        real = os.path.abspath(os.fsdecode(path))
        return real, os.path.join(self.root, "files", real.replace(":", "").lstrip("\\/"))

    def for_reading(self, path: Any) -> Any:
        if not self._has_files or self._needs_no_shadow(path):
            return path
        real, shadow = self._paths(path)
        kind = _kind(shadow)
        return (
            shadow
            if real in self._deleted or (kind and (kind != _FOLDER or not _kind(real)))
            else path
        )

    def for_writing(self, path: Any, keep: bool = False) -> Any:
        """The path to write in place of `path`. With `keep`, it starts as a copy of the user's."""
        if self._needs_no_shadow(path):
            return path
        real, shadow = self._paths(path)
        self._make_folder(os.path.dirname(shadow))
        is_copied = keep and real not in self._deleted and not _kind(shadow) and _kind(real)
        if is_copied and _kind(real) == _FOLDER:
            _mkdir(shadow)
        elif is_copied:
            with _open(shadow, "wb") as copy:
                if 0 < _stat(real).st_size <= _LARGEST_COPY:
                    with _open(real, "rb") as original:
                        shutil.copyfileobj(original, copy)
        self._deleted.discard(real)
        self._has_files = True
        if real not in self.written and not _is_housekeeping():
            self.written.append(real)
            self.on_first_write(real, shadow)
        return shadow

    def for_opening(self, path: Any, keep: bool) -> Any:
        return path if is_device(path) else self.for_writing(path, keep)

    def _make_folder(self, folder: str) -> None:
        if not _kind(folder):
            self._make_folder(os.path.dirname(folder))
            _mkdir(folder)

    def delete(self, path: Any) -> None:
        if not _kind(os.fsdecode(self.for_reading(path))):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        shadow = self.for_writing(path)
        if _kind(shadow) not in (0, _FOLDER):
            _remove(shadow)
        self._deleted.add(self._paths(path)[0])

    def forget(self) -> None:
        """Drops all writes, so that the next attempt starts from the user's files as they are."""
        self.written.clear()
        self._has_files = False
        self._deleted.clear()
        remove_folder(os.path.join(self.root, "files"))
