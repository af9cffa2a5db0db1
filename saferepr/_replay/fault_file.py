"""Reads a fault file's manifest, and refuses a bad file in one line. Needs no torch."""

from __future__ import annotations

import json
import os
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from saferepr._errors import SafereprError
from saferepr._text import one_line, size_text

FORMAT = 1
MANIFEST = "manifest.json"
OPTIONS = "options.pickle"
LARGEST_MANIFEST = 32 << 20

_MOST_GROWTH = 100  # saferepr does not compress, but a user may zip a file again
_LOCATION = {"file": str, "line": int, "function": str}
_NONE = type(None)
# A dictionary lists required keys, a list the shape of its items, a tuple the alternatives.
_MANIFEST = {
    "diagnosis": ({"kind": str, "user": (_LOCATION, _NONE)}, _NONE),
    "headline": (str, _NONE),
    "report": (str, _NONE),
    "frames": [{"location": _LOCATION, "when": str, "variables": dict}],
    "sources": dict,
    "cells": dict,
    "environment": {"python": str, "argv": [str], "path": [str], "digests": dict},
    "starts": [{"kind": str, "location": _LOCATION, "modes": dict}],
    "skipped": [str],
    "tensors": [{"dtype": str, "shape": [int], "source": str, "region": (int, _NONE)}],
}


def region_name(index: int) -> str:
    return f"tensors/{index}.pt"


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, tuple):
        return any(_fits(value, alternative) for alternative in shape)
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(
            k in value and _fits(value[k], s) for k, s in shape.items()
        )
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(item, shape[0]) for item in value)
    return isinstance(value, shape)


class FaultFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._absolute = self.path.absolute()  # a replay changes the working folder
        with self._open() as archive:
            self.manifest = self._read_manifest(archive)
            self._check_members(archive)

    def read(self, name: str) -> bytes:
        with self._open() as archive:
            return archive.read(name)

    def verify(self) -> None:
        """Reads every byte, which `show` has no need of."""
        with self._open() as archive:
            if damaged := archive.testzip():
                raise self.refusal(f"is damaged: {damaged} fails its checksum")

    def refusal(self, cause: str) -> SafereprError:
        return SafereprError(one_line(f"{self.path} {cause}", 1000))

    @contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        try:
            status = self._absolute.stat()
            if not stat.S_ISREG(status.st_mode):
                kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
                raise self.refusal(f"is {kind}; give the path of a .fault file")
            if not status.st_size:
                raise self.refusal("is empty")
            with self._absolute.open("rb") as file:
                if file.read(2) != b"PK":
                    raise self.refusal("is not a saferepr fault file")
                with zipfile.ZipFile(file) as archive:
                    # Each tensor is a zip too, and the end of a cut file may be one's.
                    if min((m.header_offset for m in archive.infolist()), default=0):
                        raise zipfile.BadZipFile
                    yield archive
        except FileNotFoundError:
            raise self.refusal("does not exist") from None
        except (PermissionError, NotADirectoryError) as error:
            raise self.refusal(f"cannot be read: {error.strerror}") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError):
            raise self.refusal("is cut short or damaged") from None

    def _read_manifest(self, archive: zipfile.ZipFile) -> dict[str, Any]:
        if MANIFEST not in archive.namelist():
            raise self.refusal("is not a saferepr fault file: it is a zip without a manifest")
        if archive.getinfo(MANIFEST).file_size > LARGEST_MANIFEST:
            raise self.refusal(f"is too large: a manifest may have {size_text(LARGEST_MANIFEST)}")
        try:
            manifest = json.loads(archive.read(MANIFEST))
        except (ValueError, RecursionError):
            raise self.refusal("is damaged: its manifest is not JSON") from None
        version = manifest.get("format") if isinstance(manifest, dict) else None
        if type(version) is not int or version < 1:
            raise self.refusal("is not a saferepr fault file: its manifest has no format number")
        if version > FORMAT:
            raise self.refusal(
                f"has format {version}; this saferepr reads up to {FORMAT}. "
                "Upgrade saferepr to open it."
            )
        for key, shape in _MANIFEST.items():
            if not _fits(manifest, {key: shape}):
                raise self.refusal(f"is damaged: its manifest has no valid {key!r}")
        return dict(manifest)

    def _check_members(self, archive: zipfile.ZipFile) -> None:
        unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > max(2 << 30, _MOST_GROWTH * self._absolute.stat().st_size):
            raise self.refusal(f"is too large: it unpacks to {size_text(unpacked)}")
        regions = {tensor["region"] for tensor in self.manifest["tensors"]} - {None}
        pickles = {str(start["pickle"]) for start in self.manifest["starts"] if "pickle" in start}
        if missing := {OPTIONS, *pickles, *map(region_name, regions)} - set(archive.namelist()):
            raise self.refusal(f"is damaged: {min(missing)} is missing")
