"""Makes a C function that calls other C functions in turn, without Python or its GIL.

ctypes can make only a function that begins by waiting for the GIL, and no compiler can be assumed.
So a few instructions walk a table of calls, which lies behind them on the same page.
"""

from __future__ import annotations

import ctypes
import mmap
import platform
import struct
from collections.abc import Sequence
from typing import NamedTuple

_TABLE_OFFSET = 64
_CODE = {
    "x86_64": """
        f30f1efa        endbr64
        55              push rbp
        4889e5          mov rbp, rsp
        488d1d31000000  lea rbx, table
        488b7b08        loop: mov rdi, [rbx + 8]
        488b7310        mov rsi, [rbx + 16]
        488b5318        mov rdx, [rbx + 24]
        ff13            call [rbx]
        4883c320        add rbx, 32
        ebec            jmp loop
    """,
    "aarch64": """
        fd7bbfa9        stp x29, x30, [sp, -16]!
        fd030091        mov x29, sp
        d3010010        adr x19, table
        6302c1a8        loop: ldp x3, x0, [x19], 16
        610ac1a8        ldp x1, x2, [x19], 16
        60003fd6        blr x3
        fdffff17        b loop
    """,
}


class NativeCall(NamedTuple):
    """A function's address, and its integer or pointer arguments."""

    function: int
    first: int = 0
    second: int = 0
    third: int = 0


def function_that_makes(calls: Sequence[NativeCall]) -> int | None:
    """The address of such a function, if Linux allows one. The last call must never return."""
    if (listing := _CODE.get(platform.machine())) is None:
        return None
    code = bytes.fromhex("".join(line.split()[0] for line in listing.strip().splitlines()))
    content = code.ljust(_TABLE_OFFSET) + b"".join(struct.pack("4Q", *call) for call in calls)
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(mmap.PAGESIZE)
    libc.valloc.restype = ctypes.c_void_p
    page: int = libc.valloc(size)  # It is never freed, since another library may chain to it.
    ctypes.memmove(page, content, len(content))
    refused = libc.mprotect(ctypes.c_void_p(page), size, mmap.PROT_READ | mmap.PROT_EXEC)
    return None if refused else page
