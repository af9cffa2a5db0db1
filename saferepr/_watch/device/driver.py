"""NVIDIA's driver through ctypes, so that any CUDA build of torch will do."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from uuid import UUID

from saferepr._base.interrupts import ours
from saferepr._watch.device.interface import UnreadableError

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

NOT_READY, ASSERT = 600, 710
STICKY = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})
BUFFER_ID, MAPPING_SIZE, MAPPING_BASE = 7, 18, 19

_RELAXED_CAPTURE = 2
_SIGNATURES = {
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuPointerGetAttribute": (c_void_p, c_int, c_uint64),
    "cuStreamIsCapturing": (c_void_p, c_void_p),
    "cuStreamWriteValue32_v2": (c_void_p, c_uint64, c_uint, c_uint),
    # These are looked up now, since the first lookup runs Python code, which can be interrupted.
    **dict.fromkeys(("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")),
    "cuThreadExchangeStreamCaptureMode": None,
}


@functools.cache
def load() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(LIBRARY)
        for name, arguments in _SIGNATURES.items():
            getattr(library, name).argtypes = arguments
    except ours(OSError, AttributeError):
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


def uuid(index: int) -> UUID:
    raw = ctypes.create_string_buffer(16)
    check(cuda().cuDeviceGetUuid_v2(raw, index), "the GPU could not be identified")
    return UUID(bytes=raw.raw)


def has_context(index: int) -> bool:
    flags, active = c_uint(), c_int()
    status = cuda().cuDevicePrimaryCtxGetState(index, byref(flags), byref(active))
    return not status and bool(active.value)


@functools.cache
def context_of(index: int) -> c_void_p:
    """The device's context. It must have one already, or this would make one, with its memory."""
    context = c_void_p()
    check(cuda().cuDevicePrimaryCtxRetain(byref(context), index), "the GPU has no context")
    return context


def call(index: int, function: Callable[..., int], *args: object) -> int:
    """Call the driver in a device's context, in the mode that cannot break a graph capture."""
    library, context = cuda(), context_of(index)
    mode, popped = byref(c_int(_RELAXED_CAPTURE)), byref(c_void_p())
    # Each change is the first thing in its `try`, so that no interrupt can leave it in force.
    try:
        library.cuCtxPushCurrent_v2(context)
        try:
            library.cuThreadExchangeStreamCaptureMode(mode)
            return function(*args)
        finally:
            library.cuThreadExchangeStreamCaptureMode(mode)
    finally:
        library.cuCtxPopCurrent_v2(popped)


def is_capturing(index: int, stream: int) -> bool:
    """Whether the stream is being captured, or using it would break another's capture."""
    capturing = c_int()
    status = call(index, cuda().cuStreamIsCapturing, stream, byref(capturing))
    return bool(capturing.value) or 900 <= status <= 910


def has_surfaced_error(index: int) -> bool:
    """Whether the device's error has surfaced. Asking does not make it surface any sooner."""
    return call(index, cuda().cuStreamIsCapturing, None, byref(c_int())) in STICKY


def pointer_attribute(index: int, attribute: int, address: int) -> int | None:
    value = c_uint64()
    failed = call(index, cuda().cuPointerGetAttribute, byref(value), attribute, address)
    return None if failed else value.value
