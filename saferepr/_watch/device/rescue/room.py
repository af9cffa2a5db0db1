"""Makes room for the reader on a full GPU, by giving up free chunks of expandable segments.

A dead context can free nothing else.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p

from saferepr._base import _torch
from saferepr._watch.device import driver
from saferepr._watch.device.interface import Span

_WANTED = 1 << 30


def make_room(index: int, segments: list[_torch.Segment], needed: Sequence[Span]) -> bool:
    """Whether any memory was freed. What is `needed` stays, although torch has freed it."""
    freed = 0
    for chunk in _free_chunks(index, segments):
        if not any(chunk.address - size < at < chunk.address + chunk.size for at, size in needed):
            freed += _release(index, chunk)
        if freed >= _WANTED:
            break
    return freed > 0


def _free_chunks(index: int, segments: list[_torch.Segment]) -> Iterator[Span]:
    blocks = [block for each in segments if each["is_expandable"] for block in each["blocks"]]
    for block in [block for block in blocks if block["state"] == "inactive"]:
        address, end = block["address"], block["address"] + block["size"]
        while address < end and (chunk := chunk_at(index, address)):
            address = chunk.address + chunk.size
            if block["address"] <= chunk.address and address <= end:
                yield chunk


def chunk_at(index: int, address: int) -> Span | None:
    base = driver.pointer_attribute(index, driver.MAPPING_BASE, address)
    size = driver.pointer_attribute(index, driver.MAPPING_SIZE, address)
    return Span(base, size) if base and size else None


def _release(index: int, chunk: Span) -> int:
    cuda, handle = driver.cuda(), c_uint64()
    if driver.call(index, cuda.cuMemRetainAllocationHandle, byref(handle), c_void_p(chunk.address)):
        return 0
    failed = driver.call(index, cuda.cuMemUnmap, c_uint64(chunk.address), c_size_t(chunk.size))
    for _ in range(1 if failed else 2):  # One hold is ours, and the other is torch's.
        driver.call(index, cuda.cuMemRelease, handle)
    return 0 if failed else chunk.size
