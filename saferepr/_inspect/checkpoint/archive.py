"""Writes what `torch.load` reads, a piece at a time. `torch.save` needs every tensor whole."""

from __future__ import annotations

import io
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO

import torch

from saferepr._base import _torch
from saferepr._base.views import View

_FOLDER = "checkpoint"
_ALIGNMENT = 64  # With `mmap=True`, torch uses the bytes where they lie.
_PADDING = struct.Struct("<2sH")
_ZIP64_FIELD = 20


@dataclass(frozen=True)
class _Storage:
    key: str
    size: int


@dataclass(frozen=True)
class StoredTensor:
    storage: _Storage
    view: View

    def __reduce__(self) -> tuple[object, ...]:
        view = self.view
        layout = 0, tuple(view.shape), view.strides
        return _torch.rebuild_tensor(), (self.storage, *layout, False, OrderedDict(), view.dtype)


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> object:
        if type(value) is _Storage:
            return "storage", torch.UntypedStorage, value.key, "cpu", value.size
        return None


class Archive:
    """A file for `torch.load`. Tensors come first, so that their flaws can go in the notes."""

    def __init__(self, file: IO[bytes], members: zipfile.ZipFile) -> None:
        self._file, self._members = file, members
        members.writestr(f"{_FOLDER}/version", "3\n")
        members.writestr(f"{_FOLDER}/byteorder", sys.byteorder)

    def add_tensor(self, view: View, pieces: Iterable[memoryview]) -> StoredTensor:
        storage = _Storage(str(len(self._members.filelist)), view.span)
        info = zipfile.ZipInfo(f"{_FOLDER}/data/{storage.key}")
        info.CRC = 0
        header = len(info.FileHeader(zip64=False)) + _PADDING.size + _ZIP64_FIELD
        padding = -(self._file.tell() + header) % _ALIGNMENT
        info.extra = _PADDING.pack(b"FB", padding) + bytes(padding)
        with self._members.open(info, "w", force_zip64=True) as member:
            for piece in pieces:
                member.write(piece)
        return StoredTensor(storage, view)

    def finish(self, contents: object) -> None:
        _Pickler(pickled := io.BytesIO(), protocol=2).dump(contents)
        self._members.writestr(f"{_FOLDER}/data.pkl", pickled.getvalue())
