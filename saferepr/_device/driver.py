"""NVIDIA's driver through ctypes, so that any CUDA build of torch will do."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

from saferepr._device.interface import UnreadableError

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

NOT_READY = 600
STICKY = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})
BUFFER_ID, MAPPING_SIZE, MAPPING_BASE = 7, 18, 19

_RELAXED_CAPTURE = 2
_SIGNATURES = {
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuPointerGetAttribute": (c_void_p, c_int, c_uint64),
    "cuStreamIsCapturing": (c_void_p, c_void_p),
    # Looked up now, since the first lookup runs Python code that a debugger would step into.
    **dict.fromkeys(("cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")),
    "cuStreamWriteValue32_v2": None,
}


@functools.cache
def load() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(LIBRARY)
        for name, arguments in _SIGNATURES.items():
            getattr(library, name).argtypes = arguments
    except (OSError, AttributeError):
        return None
    return library


def cuda() -> ctypes.CDLL:
    library = load()
    if library is None:
        raise UnreadableError("NVIDIA's driver was not found")
    return library


def error_text(status: int) -> str:
    text = ctypes.c_char_p()
    cuda().cuGetErrorString(status, byref(text))
    return text.value.decode() if text.value else f"CUDA error {status}"


def check(status: int, doing: str) -> None:
    if status:
        raise UnreadableError(f"{doing}: {error_text(status)}")


def version() -> str:
    number = c_int()
    cuda().cuDriverGetVersion(byref(number))
    return f"{number.value // 1000}.{number.value % 1000 // 10}"


def uuid(index: int) -> str:
    raw = ctypes.create_string_buffer(16)
    check(cuda().cuDeviceGetUuid_v2(raw, index), "the GPU could not be identified")
    return raw.raw.hex()


def device_count() -> int:
    count = c_int()
    cuda().cuDeviceGetCount(byref(count))
    return count.value


def has_context(index: int) -> bool:
    flags, active = c_uint(), c_int()
    status = cuda().cuDevicePrimaryCtxGetState(index, byref(flags), byref(active))
    return not status and bool(active.value)


@functools.cache
def context_of(index: int) -> c_void_p:
    """Only for a device that has a context: this would create one, with its memory."""
    context = c_void_p()
    check(cuda().cuDevicePrimaryCtxRetain(byref(context), index), "the GPU has no context")
    return context


@contextmanager
def using(index: int) -> Iterator[ctypes.CDLL]:
    """Make a device current, in the mode whose calls cannot break any thread's graph capture."""
    library, mode = cuda(), c_int(_RELAXED_CAPTURE)
    check(library.cuCtxPushCurrent_v2(context_of(index)), "the GPU's context is gone")
    library.cuThreadExchangeStreamCaptureMode(byref(mode))
    try:
        yield library
    finally:
        library.cuThreadExchangeStreamCaptureMode(byref(mode))
        library.cuCtxPopCurrent_v2(byref(c_void_p()))


def is_capturing(stream: int) -> bool:
    """Also true of the default stream while using it would break another stream's capture."""
    capturing = c_int()
    status = cuda().cuStreamIsCapturing(stream, byref(capturing))
    return bool(capturing.value) or 900 <= status <= 910


def pointer_attribute(attribute: int, address: int) -> int | None:
    value = c_uint64()
    return None if cuda().cuPointerGetAttribute(byref(value), attribute, address) else value.value
