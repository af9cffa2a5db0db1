"""Makes the functions that write files use the scratch folder."""

from __future__ import annotations

import builtins
import functools
import io
import os
import shutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from saferepr._base.hooking.imports import after_import
from saferepr._base.hooking.patches import Patches
from saferepr._base.hooking.untraced import untraced
from saferepr._replay.run.isolation.scratch import Scratch, exists

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

_patches = Patches()


def _redirect(
    owner: object, name: str, *places: tuple[str, Callable[[object], object] | None]
) -> None:
    """`places` are the leading parameters, by name, each with what maps its path."""
    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def redirected(*args: Any, **kwargs: Any) -> object:
        given = list(args)
        for place, (parameter, move) in enumerate(places if kwargs.get("dir_fd") is None else ()):
            if move and place < len(given):
                given[place] = untraced(move, given[place])
            elif move and parameter in kwargs:
                kwargs[parameter] = untraced(move, kwargs[parameter])
        return original(*given, **kwargs)

    _patches.set(owner, name, redirected)
    for support in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in support:
            support.add(redirected)


def _redirect_opening(scratch: Scratch) -> None:
    os_open, io_open = os.open, io.open

    def open_file(file: object, mode: str = "r", *args: Any, **kwargs: Any) -> object:
        if set(mode) & set("wax+"):
            return io_open(
                untraced(scratch.for_opening, file, "w" not in mode), mode, *args, **kwargs
            )
        return io_open(untraced(scratch.for_reading, file), mode, *args, **kwargs)

    def open_descriptor(path: str, flags: int, *args: Any, **kwargs: Any) -> int:
        if kwargs.get("dir_fd") is None and flags & WRITING:
            path = untraced(scratch.for_opening, path, not flags & os.O_TRUNC)
        elif kwargs.get("dir_fd") is None:
            path = untraced(scratch.for_reading, path)
        return os_open(path, flags, *args, **kwargs)

    _patches.set(builtins, "open", open_file)
    _patches.set(io, "open", open_file)
    _patches.set(os, "open", open_descriptor)


def _mapping_privately(scratch: Scratch, from_file: Callable[..., object]) -> Callable[..., object]:
    """Writes to a shared mapping would reach its file."""

    def map_file(
        filename: object, shared: bool | None = False, *args: Any, **kwargs: Any
    ) -> object:
        path = untraced(scratch.for_reading, filename)
        if shared and not exists(os.fsdecode(path)):
            return from_file(untraced(scratch.for_writing, filename), True, *args, **kwargs)
        return from_file(path, False, *args, **kwargs)

    return map_file


def redirect_files(scratch: Scratch) -> None:
    read, write = scratch.for_reading, scratch.for_writing
    edit = functools.partial(write, keep=True)

    def delete(path: object, *args: Any, **kwargs: Any) -> None:
        untraced(scratch.delete, path)

    def delete_tree(path: str, ignore_errors: bool = False, *args: Any, **kwargs: Any) -> None:
        if not ignore_errors or os.path.exists(path):
            untraced(scratch.delete, path)

    def database(path: object) -> object:
        return path if path in (":memory:", "") else edit(path)

    def redirect_torch(torch: Any) -> None:
        _redirect(torch, "save", ("obj", None), ("f", write))
        for owner in (torch, torch.UntypedStorage):
            _patches.wrap(owner, "from_file", functools.partial(_mapping_privately, scratch))

    def redirect_safetensors(module: ModuleType) -> None:
        _redirect(module, "serialize_file", ("tensor_dict", None), ("filename", write))

    _redirect_opening(scratch)
    for name in ("remove", "unlink", "rmdir"):
        _patches.set(os, name, delete)
    _patches.set(shutil, "rmtree", delete_tree)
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
    if sys.platform == "win32":  # There these do not go through the functions above.
        import _winapi

        _redirect(_winapi, "CopyFile2", ("existing_file_name", read), ("new_file_name", write))
        for name in ("exists", "lexists", "isfile", "isdir", "islink"):
            _redirect(os.path, name, ("path", read))
    # These write from C++ or Rust.
    after_import("torch", redirect_torch)
    after_import("safetensors.torch", redirect_safetensors)
    after_import("sqlite3", lambda sqlite: _redirect(sqlite, "connect", ("database", database)))
