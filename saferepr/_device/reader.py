"""Starts the reader process and talks to it. Every wait is bounded."""

from __future__ import annotations

import atexit
import ctypes
import json
import mmap
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from saferepr._device import driver, reader_program
from saferepr._device.interface import UnreadableError

_START_SECONDS = 5.0
_ANSWER_SECONDS = 3.0
_PIECE = 2 << 20  # the window holds two, so that both processes copy at once
_SMALL = 1 << 16
_HUGE_PAGE = 2 << 20
_OUT_OF_MEMORY = 2
# A virtual environment's launcher on Windows is another process than the Python that it starts.
_PYTHON = getattr(sys, "_base_executable", None) if sys.platform == "win32" else None


class ReaderGoneError(UnreadableError):
    """The process ended. Another may do better."""


class ReaderFailedError(UnreadableError):
    """No reader will work."""


_readers: list[Reader] = []


@atexit.register  # now, so that it runs after any exit hook that needs a reader
def _close_all() -> None:
    for reader in _readers:
        reader.close()


def _ask_for_huge_pages(memory: memoryview) -> None:
    """Touching fresh memory one small page at a time takes longer than all the copying."""
    if len(memory) >= _HUGE_PAGE and (advice := getattr(mmap, "MADV_HUGEPAGE", None)):
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        lead = -address % _HUGE_PAGE
        whole = (len(memory) - lead) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address + lead), ctypes.c_size_t(whole), advice)


class Reader:
    def __init__(self, uuid: str) -> None:
        self.chunks: set[str] = set()
        self._owner = os.getpid()
        self._process: subprocess.Popen[bytes] | None = None
        self._window: memoryview | None = None
        self._channel, theirs = socket.socketpair()
        _readers.append(self)
        try:
            with theirs:
                self._spawn(uuid, theirs)
            self._channel.settimeout(_START_SECONDS)
            status = self._status()
        except (OSError, UnreadableError) as error:
            self.close()
            raise ReaderFailedError(f"the reader could not start: {error}") from None
        if status:
            self.close()
            why = " (it needs about 600 MB on the GPU)" if status == _OUT_OF_MEMORY else ""
            raise ReaderFailedError(f"the reader could not start: {driver.error_text(status)}{why}")
        self._channel.settimeout(_ANSWER_SECONDS)

    def _spawn(self, uuid: str, theirs: socket.socket) -> None:
        window = os.memfd_create("saferepr") if hasattr(os, "memfd_create") else None
        try:
            if window is not None:
                os.ftruncate(window, 2 * _PIECE)
                self._window = memoryview(mmap.mmap(window, 0))
            shared = [file for file in (theirs.fileno(), window) if file is not None]
            self._process = process = subprocess.Popen(
                [_PYTHON or sys.executable, "-I", "-S", "-"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=() if sys.platform == "win32" else shared,
                start_new_session=True,  # Ctrl-C is meant for the user's program
            )
        finally:
            if window is not None:
                os.close(window)
        if sys.platform == "win32":
            end = theirs.share(process.pid)
        else:
            end = theirs.fileno()
        call = f"\nserve{(driver.LIBRARY, uuid, self._owner, end, window)!r}\n"
        assert process.stdin
        with process.stdin:
            process.stdin.write(Path(reader_program.__file__).read_bytes() + call.encode())

    def open_chunk(self, key: str, descriptor: int, size: int) -> None:
        self._send({"key": key, "size": size}, descriptor)
        driver.check(self._status(), "the reader could not map the memory")
        self.chunks.add(key)

    def read(self, key: str, offset: int, into: memoryview) -> None:
        _ask_for_huge_pages(into)
        window = self._window if len(into) > _SMALL else None
        filled: tuple[memoryview, memoryview] | None = None
        for start in range(0, len(into), _PIECE):
            piece, at = into[start : start + _PIECE], start % (2 * _PIECE)
            where = {"key": key, "offset": offset + start, "size": len(piece)}
            self._send(where if window is None else {**where, "window": at})
            if filled:
                filled[0][:] = filled[1]
            driver.check(self._status(), "the reader could not read the memory")
            if window is None:
                self._receive(piece)
            else:
                filled = piece, window[at : at + len(piece)]
        if filled:
            filled[0][:] = filled[1]

    def _send(self, request: dict[str, Any], descriptor: int | None = None) -> None:
        line = json.dumps(request).encode() + b"\n"
        try:
            if descriptor is None:
                self._channel.sendall(line, getattr(socket, "MSG_NOSIGNAL", 0))
            else:
                socket.send_fds(self._channel, [line], [descriptor])
        except OSError:
            raise ReaderGoneError("the reader was ended") from None

    def _status(self) -> int:
        self._receive(raw := memoryview(bytearray(reader_program.STATUS.size)))
        return int(reader_program.STATUS.unpack(raw)[0])

    def _receive(self, into: memoryview) -> None:
        try:
            while into:
                if not (count := self._channel.recv_into(into)):
                    raise ConnectionError
                into = into[count:]
        except TimeoutError:
            raise ReaderFailedError("the reader did not answer") from None
        except OSError:
            raise ReaderGoneError("the reader was ended") from None

    def close(self) -> None:
        self._channel.close()
        if self._process and os.getpid() == self._owner:
            self._process.kill()
            try:
                self._process.wait(1)
            except subprocess.TimeoutExpired:
                return  # stuck in the driver; the system reaps it
