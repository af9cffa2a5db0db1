"""Keeps a replay from touching the user's files and services. Against accidents: no sandbox."""

from __future__ import annotations

import ctypes
import os
import stat
import struct
import sys
import tempfile
import threading
from contextlib import suppress
from typing import Any

from saferepr._replay.saferepr_scratch import DEVICES, WRITING, Scratch, is_device, redirect_files
from saferepr._saferepr_untraced import after_import, untraced

_REFUSED = {
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.fork"), "start a process"),
    **dict.fromkeys(
        ("os.forkpty", "os.posix_spawn", "os.spawn", "os.startfile"), "start a process"
    ),
    **dict.fromkeys(("os.kill", "os.killpg"), "signal a process"),
    **dict.fromkeys(("socket.connect", "socket.bind", "socket.sendto"), "use the network"),
    **dict.fromkeys(("socket.sendmsg", "socket.getaddrinfo"), "use the network"),
}
# How many of each event's leading arguments are paths that it changes.
_CHANGES = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.utime"), 1),
    **dict.fromkeys(("os.chmod", "os.chown", "os.setxattr", "os.removexattr", "os.chflags"), 1),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink"), 2),
}
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _NO_NEW_PRIVILEGES = 444, 445, 446, 38
_MOST_DESCRIPTORS = 1024
_WRITE_FILE = 1 << 1
_REMOVE_FOLDER = 1 << 4  # an empty one, which is what the scratch folder is at the end


class Confinement:
    def __init__(self, folder: str) -> None:
        """Lasts for the rest of the process. A debugger's connection is open already, and stays."""
        self.scratch = Scratch(folder)
        self.refused: list[str] = []
        sys.dont_write_bytecode = True
        tempfile.tempdir = self.scratch.root
        _disconnect_inherited_files()
        _landlock(self.scratch.root)
        redirect_files(self.scratch)
        sys.addaudithook(self._audit)
        if subprocesses := sys.modules.get("_posixsubprocess"):
            # multiprocessing goes around the audited functions.
            vars(subprocesses)["fork_exec"] = lambda *args: self._refuse("start a process")
        after_import("_posixshmem", self._refuse_shared_memory)

    def _refuse_shared_memory(self, module: object) -> None:
        for name in ("shm_open", "shm_unlink"):
            setattr(module, name, lambda *args, **kwargs: self._refuse("use shared memory"))

    def _refuse(self, action: str) -> None:
        if action not in self.refused:
            self.refused.append(action)
        raise PermissionError(f"a replay may not {action}")

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _REFUSED and not untraced(_in_debuggers_thread):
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
    """A saved object may hold the number of a descriptor, which means another file here."""
    with open(os.devnull, "wb") as nowhere:
        for descriptor in range(3, _MOST_DESCRIPTORS):
            with suppress(OSError):  # It is not open, or not for writing.
                if stat.S_ISREG(os.fstat(descriptor).st_mode):
                    os.write(descriptor, b"")
                    os.dup2(nowhere.fileno(), descriptor)


def _in_debuggers_thread() -> bool:
    return bool(getattr(threading.current_thread(), "is_pydev_daemon_thread", False))


def _landlock(folder: str) -> None:
    """Where Linux offers it, the kernel stops writes and connections from native code too."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)
    if version < 2:  # the first cannot allow moving a file between folders
        return
    writes = 0b11_1111_1111_0010 | (1 << 14 if version >= 3 else 0)
    handled = struct.pack("QQ", writes, 0b11) if version >= 4 else struct.pack("Q", writes)
    ruleset = libc.syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0)
    if ruleset < 0:
        return
    failed = False
    for allowed, rights in (
        (folder, writes),
        *((device, _WRITE_FILE) for device in DEVICES if os.path.exists(device)),
        (os.path.dirname(folder), _REMOVE_FOLDER),
    ):
        descriptor = os.open(allowed, os.O_PATH)
        failed |= (
            libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0) != 0
        )
        os.close(descriptor)
    if not failed and not libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        libc.syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
