"""Sends a replay's writes to a scratch folder, where its later reads find them."""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import io
import os
import shutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

from saferepr._saferepr_untraced import after_import, untraced

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# These may be opened for writing. /dev/stdout is not one, since it may stand for a user's log.
DEVICES = (os.devnull, "/dev/tty")

_LARGEST_COPY = 256 << 20  # a larger file that is appended to starts empty
_FOLDER = 0o040000
_stat, _mkdir, _remove, _rmdir, _open = os.stat, os.mkdir, os.remove, os.rmdir, io.open


def _kind(path: str) -> int:
    """The type bits of what is at `path`; 0 if nothing is."""
    try:
        return _stat(path).st_mode & 0o170000
    except (OSError, ValueError):
        return 0


def remove_folder(folder: str) -> None:
    """Works under the redirection, which takes `shutil.rmtree` away."""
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


def is_device(path: object) -> bool:
    return isinstance(path, (str, bytes, os.PathLike)) and os.fsdecode(path) in DEVICES


class Scratch:
    def __init__(self, root: str) -> None:
        self.root = os.path.realpath(root)
        self.written: list[str] = []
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
        if not self.written or self._needs_no_shadow(path):
            return path
        real, shadow = self._paths(path)
        kind = _kind(shadow)
        return (
            shadow
            if real in self._deleted or (kind and (kind != _FOLDER or not _kind(real)))
            else path
        )

    def for_writing(self, path: Any, keep: bool = False) -> Any:
        """With `keep`, the file there starts as a copy of the user's."""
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
        if real not in self.written:
            self.written.append(real)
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
        """Each attempt starts from the user's files as they are."""
        self.written.clear()
        self._deleted.clear()
        remove_folder(os.path.join(self.root, "files"))


def _redirect(owner: Any, name: str, *places: tuple[str, Callable[[Any], Any] | None]) -> None:
    """`places` are the leading parameters, by name, each with what maps its path."""
    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        given = list(args)
        for place, (parameter, move) in enumerate(places if kwargs.get("dir_fd") is None else ()):
            if move and place < len(given):
                given[place] = untraced(move, given[place])
            elif move and parameter in kwargs:
                kwargs[parameter] = untraced(move, kwargs[parameter])
        return original(*given, **kwargs)

    setattr(owner, name, redirected)
    for support in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in support:
            support.add(redirected)


def _redirect_opening(scratch: Scratch) -> None:
    os_open = os.open

    def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wax+"):
            return _open(
                untraced(scratch.for_opening, file, "w" not in mode), mode, *args, **kwargs
            )
        return _open(untraced(scratch.for_reading, file), mode, *args, **kwargs)

    def open_descriptor(path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        if kwargs.get("dir_fd") is None and flags & WRITING:
            path = untraced(scratch.for_opening, path, not flags & os.O_TRUNC)
        elif kwargs.get("dir_fd") is None:
            path = untraced(scratch.for_reading, path)
        return os_open(path, flags, *args, **kwargs)

    builtins.open = io.open = open_file
    os.open = open_descriptor


def _mapping_privately(from_file: Callable[..., Any], scratch: Scratch) -> Callable[..., Any]:
    """Writes to a shared mapping would reach its file."""

    def map_file(filename: Any, shared: bool | None = False, *args: Any, **kwargs: Any) -> Any:
        path = untraced(scratch.for_reading, filename)
        if shared and not _kind(os.fsdecode(path)):
            return from_file(untraced(scratch.for_writing, filename), True, *args, **kwargs)
        return from_file(path, False, *args, **kwargs)

    return map_file


def redirect_files(scratch: Scratch) -> None:
    read, write = scratch.for_reading, scratch.for_writing
    edit = functools.partial(write, keep=True)

    def delete(path: Any, *args: Any, **kwargs: Any) -> None:
        untraced(scratch.delete, path)

    def delete_tree(path: Any, ignore_errors: bool = False, *args: Any, **kwargs: Any) -> None:
        if not ignore_errors or os.path.exists(path):
            untraced(scratch.delete, path)

    def database(path: Any) -> Any:
        return path if path in (":memory:", "") else edit(path)

    def redirect_torch(torch: Any) -> None:
        _redirect(torch, "save", ("obj", None), ("f", write))
        for owner in (torch, torch.UntypedStorage):
            owner.from_file = _mapping_privately(owner.from_file, scratch)

    def redirect_safetensors(module: ModuleType) -> None:
        _redirect(module, "serialize_file", ("tensor_dict", None), ("filename", write))

    _redirect_opening(scratch)
    os.remove = os.unlink = os.rmdir = delete
    shutil.rmtree = delete_tree  # type: ignore[assignment]
    for name in ("stat", "lstat", "listdir", "scandir", "access"):
        _redirect(os, name, ("path", read))
    for name in (
        "mkdir",
        "chmod",
        "chown",
        "utime",
        "truncate",
        "setxattr",
        "removexattr",
        "mkfifo",
    ):
        _redirect(os, name, ("path", edit))
    for name in ("rename", "replace", "link"):
        _redirect(os, name, ("src", edit), ("dst", write))
    _redirect(os, "symlink", ("src", edit), ("dst", write))
    # These write from C++ or Rust.
    after_import("torch", redirect_torch)
    after_import("safetensors.torch", redirect_safetensors)
    after_import("sqlite3", lambda sqlite: _redirect(sqlite, "connect", ("database", database)))
