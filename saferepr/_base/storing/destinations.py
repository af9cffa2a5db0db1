"""Refuses a path that cannot be written now, which beats failing after hours of training."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from saferepr._base.errors import SafereprError
from saferepr._base.text import one_line


def writable_path(given: object, what: str) -> Path:
    """The path that was given, made absolute since the program may change its folder."""
    if not isinstance(given, (str, os.PathLike)) or not os.fspath(given) or "\0" in str(given):
        raise SafereprError(f"{what} must be the path of a file, not {one_line(repr(given))}")
    path = Path(text := os.fsdecode(given)).expanduser().absolute()
    try:
        if path.is_dir() or text.endswith(("/", os.sep)):
            raise SafereprError(f"{text} cannot be written: it is a folder")
        if not path.parent.is_dir():
            raise SafereprError(f"{text} cannot be written: its folder does not exist")
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise SafereprError(f"{text} cannot be written: {error.strerror or error}") from None
    return path
