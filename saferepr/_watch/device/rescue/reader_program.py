"""The reader: a process of its own, with a healthy context, that maps the dead one's memory.

It is fed to `python -I -S -` as text, which no debugger attaches to, so it stands alone.
A request is a line of JSON. An answer is a status, then the bytes unless they went to the window.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import mmap
import os
import socket
import struct
import threading
import time
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import TypedDict

STATUS = struct.Struct("<i")
NO_DEVICE = 100
POSIX_FD, FABRIC = 1, 8
_LAZY_PEER_ACCESS, _ON_DEVICE, _READ_WRITE = 1, 1, 3


class Request(TypedDict):
    """A request for a copy or, with a descriptor or a fabric's handle, for a chunk's mapping."""

    key: str
    offset: int
    size: int
    window: int | None  # The bytes go to this offset of the shared window, or else to the channel.
    fabric: str | None


class _Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


class _DriverError(Exception):
    pass


def _check(status: int) -> None:
    if status:
        raise _DriverError(status)


class _Mappings:
    def __init__(self, library: str, uuid: str) -> None:
        self.cuda = cuda = ctypes.CDLL(library)
        self.bases: dict[str, int] = {}
        count, context, found = c_int(), c_void_p(), ctypes.create_string_buffer(16)
        _check(cuda.cuInit(0) or cuda.cuDeviceGetCount(byref(count)))
        for self.device in range(count.value):
            if not cuda.cuDeviceGetUuid_v2(found, self.device) and found.raw.hex() == uuid:
                _check(cuda.cuDevicePrimaryCtxRetain(byref(context), self.device))
                _check(cuda.cuCtxSetCurrent(context))
                return
        raise _DriverError(NO_DEVICE)

    def open_segment(self, key: str) -> None:
        base, handle = c_uint64(), _Handle.from_buffer_copy(bytes.fromhex(key))
        _check(self.cuda.cuIpcOpenMemHandle_v2(byref(base), handle, _LAZY_PEER_ACCESS))
        self.bases[key] = base.value

    def open_chunk(self, key: str, handle: int | bytes, length: int) -> None:
        cuda, size = self.cuda, c_size_t(length)
        base, chunk, zero = c_uint64(), c_uint64(), c_uint64()
        if isinstance(handle, bytes):
            status = cuda.cuMemImportFromShareableHandle(byref(chunk), handle, FABRIC)
        else:
            status = cuda.cuMemImportFromShareableHandle(byref(chunk), c_void_p(handle), POSIX_FD)
            os.close(handle)
        _check(status or cuda.cuMemAddressReserve(byref(base), size, zero, zero, zero))
        _check(cuda.cuMemMap(base, size, zero, chunk, zero))
        access = (c_int * 3)(_ON_DEVICE, self.device, _READ_WRITE)
        _check(cuda.cuMemSetAccess(base, size, access, c_size_t(1)))
        self.bases[key] = base.value

    def copy(self, key: str, offset: int, into: memoryview) -> None:
        if key not in self.bases:
            self.open_segment(key)
        target = (ctypes.c_char * len(into)).from_buffer(into)
        source = c_uint64(self.bases[key] + offset)
        _check(self.cuda.cuMemcpyDtoH_v2(target, source, c_size_t(len(into))))


def _end_with(parent: int) -> None:
    """Exit with the program, even if the main thread hangs in the driver."""
    with contextlib.suppress(OSError):
        while True:
            os.kill(parent, 0)
            time.sleep(0.2)
    os._exit(0)


def _receive(channel: socket.socket) -> tuple[Request, list[int]]:
    line, descriptors = b"", list[int]()
    while not line.endswith(b"\n"):
        more, passed, _, _ = socket.recv_fds(channel, 4096, 1)
        if not more:
            os._exit(0)
        line, descriptors = line + more, descriptors + passed
    return json.loads(line), descriptors


def serve(library: str, uuid: str, parent: int, end: int, window_file: int) -> None:
    if os.fork():  # A program that waits for all its children must not wait for the reader.
        os._exit(0)
    channel = socket.socket(fileno=end)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    window = memoryview(mmap.mmap(window_file, 0))
    try:
        mappings = _Mappings(library, uuid)
    except _DriverError as error:
        channel.sendall(STATUS.pack(*error.args))
        return
    channel.sendall(STATUS.pack(0))
    while True:
        request, descriptors = _receive(channel)
        key, size, at, reply = request["key"], request["size"], request["window"], b""
        try:
            if descriptors:
                mappings.open_chunk(key, descriptors[0], size)
            elif request["fabric"]:
                mappings.open_chunk(key, bytes.fromhex(request["fabric"]), size)
            elif at is None:
                mappings.copy(key, request["offset"], data := memoryview(bytearray(size)))
                reply = data.tobytes()
            else:
                mappings.copy(key, request["offset"], window[at : at + size])
            channel.sendall(STATUS.pack(0) + reply)
        except _DriverError as error:
            channel.sendall(STATUS.pack(*error.args))
