"""Keeps a replay from touching the user's files and services. Against accidents: no sandbox."""

from __future__ import annotations

import os
import socket
import stat
import sys
import tempfile
import threading
from contextlib import suppress
from types import FrameType
from typing import Any

from saferepr._base.hooking.imports import after_import
from saferepr._base.hooking.patches import Patches
from saferepr._base.hooking.untraced import untraced
from saferepr._replay.run.isolation.landlock import restrict_writes_to
from saferepr._replay.run.isolation.redirection import WRITING, redirect_files
from saferepr._replay.run.isolation.scratch import Scratch, is_device

_REFUSED = {
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.fork"), "start a process"),
    **dict.fromkeys(
        ("os.forkpty", "os.posix_spawn", "os.spawn", "os.startfile"), "start a process"
    ),
    "_winapi.CreateProcess": "start a process",
    **dict.fromkeys(("os.kill", "os.killpg", "_winapi.TerminateProcess"), "signal a process"),
    **dict.fromkeys(("socket.connect", "socket.bind", "socket.sendto"), "use the network"),
    **dict.fromkeys(("socket.sendmsg", "socket.getaddrinfo"), "use the network"),
}
# This many of each event's leading arguments are paths that it changes.
_CHANGES = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.utime"), 1),
    **dict.fromkeys(("os.chmod", "os.chown", "os.setxattr", "os.removexattr", "os.chflags"), 1),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink", "_winapi.CreateJunction"), 2),
}
_SHARED_MEMORY = {"shm_open", "shm_unlink", "CreateFileMapping", "OpenFileMapping"}
_MOST_DESCRIPTORS = 1024


_patches = Patches()


class Confinement:
    def __init__(self, folder: str) -> None:
        """Confines the process for good. A debugger's connection is open already, and stays."""
        self.scratch = Scratch(folder)
        self.refused: list[str] = []
        sys.dont_write_bytecode = True
        tempfile.tempdir = self.scratch.root
        if os.name != "nt":  # There none is inherited, and an empty write to any file succeeds.
            _disconnect_inherited_files()
        restrict_writes_to(self.scratch.root)
        redirect_files(self.scratch)
        sys.addaudithook(self._audit)
        if subprocesses := sys.modules.get("_posixsubprocess"):
            # The multiprocessing module goes around the audited functions.
            _patches.set(subprocesses, "fork_exec", lambda *args: self._refuse("start a process"))
        after_import("_winapi" if os.name == "nt" else "_posixshmem", self._refuse_shared_memory)

    def _refuse_shared_memory(self, module: object) -> None:
        for name in _SHARED_MEMORY.intersection(dir(module)):
            _patches.set(module, name, lambda *args, **kwargs: self._refuse("use shared memory"))

    def _refuse(self, action: str) -> None:
        if action not in self.refused:
            self.refused.append(action)
        raise PermissionError(f"a replay may not {action}")

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _REFUSED and not untraced(_is_exempt, sys._getframe().f_back):
            self._refuse(_REFUSED[event])
        # What was bound before the redirection, or goes around it, is stopped here.
        changed = args[: _CHANGES.get(event, 0)]
        if (
            event == "open"
            and args[2] & WRITING
            and not (type(args[0]) is int or is_device(args[0]))
        ):
            changed = args[:1]
        for path in changed:
            if not untraced(self.scratch.holds, path):
                what = "a file through its descriptor" if type(path) is int else os.fsdecode(path)
                self._refuse(f"change {what}")


def _disconnect_inherited_files() -> None:
    """Points open files at nowhere, since a saved object may hold a descriptor's number."""
    with open(os.devnull, "wb") as nowhere:
        for descriptor in range(3, _MOST_DESCRIPTORS):
            with suppress(OSError):  # It is not open, or not for writing.
                if stat.S_ISREG(os.fstat(descriptor).st_mode):
                    os.write(descriptor, b"")
                    os.dup2(nowhere.fileno(), descriptor)


def _is_exempt(caller: FrameType | None) -> bool:
    """Whether a debugger is asking, or `socketpair`, which on Windows connects to itself."""
    if caller and caller.f_code is socket.socketpair.__code__:
        return True
    return bool(getattr(threading.current_thread(), "is_pydev_daemon_thread", False))
