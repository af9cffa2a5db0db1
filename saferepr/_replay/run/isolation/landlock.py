"""Has Linux itself stop a replay's writes and connections, those of native code too."""

from __future__ import annotations

import ctypes
import os
import struct
import sys

from saferepr._replay.run.isolation.scratch import DEVICES

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _NO_NEW_PRIVILEGES = 444, 445, 446, 38
_WRITE_FILE = 1 << 1
# This allows removing an empty folder, as the scratch folder is at the end.
_REMOVE_FOLDER = 1 << 4


def restrict_writes_to(folder: str) -> None:
    """Allows this process to write only in `folder`, if the kernel has Landlock."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)
    if version < 2:  # The first version cannot allow moving a file between folders.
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
