"""The tensors met in an object, grouped by the memory that they share."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch

from saferepr._base import _torch
from saferepr._base.views import View, host_bytes
from saferepr._inspect.evidence import sources
from saferepr._inspect.evidence.sources import Access
from saferepr._watch.device.interface import UnreadableError

_ALIGNMENT = 16  # This keeps the offset of every dtype a whole number of elements.

CHECKED, NEEDED, SHOWN, LATER = range(4)  # Tensors get the budget in this order.


@dataclass(eq=False)
class Entry:
    view: View
    access: Access
    tensor: torch.Tensor | None  # There is none if it was only noted.
    rank: int
    offset: int = 0  # The bytes from the start of the entry's region.
    strides: tuple[int, ...] = ()
    region: int | None = None  # A stand-in has none.
    is_buffer: bool = False


@dataclass
class Region:
    start: int
    end: int
    entries: list[Entry] = field(default_factory=list)

    @property
    def size(self) -> int:
        lone = self._lone_and_sparse()
        return lone.elements * lone.itemsize if lone else self.end - self.start

    def _lone_and_sparse(self) -> View | None:
        """The region's only view if that is mostly gaps, as a column of a large matrix is."""
        view = self.entries[0].view
        return view if all(entry.view == view for entry in self.entries) and view.has_gaps else None

    def load(self) -> torch.Tensor | None:
        """The region's bytes, or None if they are unreadable. Each entry learns its place."""
        read = self.entries[0].access.read
        assert read
        try:
            if lone := self._lone_and_sparse():
                compact = lone.load(read)
                for entry in self.entries:
                    entry.offset, entry.strides = 0, compact.stride()
                return compact.view(-1).view(torch.uint8)
            padding = self.start % _ALIGNMENT
            memory, buffer = host_bytes(padding + self.end - self.start)
            buffer[:padding] = bytes(padding)
            if self.end > self.start:
                read(self.start, buffer[padding:])
        except UnreadableError as error:
            for entry in self.entries:
                entry.access = Access("lost", reason=str(error))
            return None
        for entry in self.entries:
            entry.offset = padding + entry.view.address - self.start
        return memory


class TensorTable:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._indices: dict[object, int] = {}

    def add(self, value: torch.Tensor | View, rank: int = NEEDED) -> int:
        """Enters a dense tensor, or a view that the culprit's call noted, and gives its index."""
        key = value if isinstance(value, View) else id(value)
        if key not in self._indices:
            if isinstance(value, View):
                view, access, tensor = value, sources.access_to_noted(value), None
            else:
                dense = View.of(value)
                assert dense
                view, access, tensor = dense, sources.access_to(value, dense), value
            entry = Entry(view, sources.confirmed(access, view), tensor, rank)
            entry.strides = view.strides or ()
            self._indices[key] = len(self.entries)
            self.entries.append(entry)
        entry = self.entries[self._indices[key]]
        entry.rank = min(entry.rank, rank)
        return self._indices[key]

    def regions(self) -> list[Region]:
        """The stretches of memory to copy. Tensors that overlap share one, and so still alias."""
        groups: dict[object, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            if entry.access.read:
                groups[_memory_of(entry)].append(entry)
        regions: list[Region] = []
        for entries in groups.values():
            region = None
            for entry in sorted(entries, key=lambda entry: entry.view.address):
                start, end = entry.view.address, entry.view.address + entry.view.span
                if region is None or start >= region.end:
                    regions.append(region := Region(start, end))
                region.end = max(region.end, end)
                region.entries.append(entry)
        return regions


def _memory_of(entry: Entry) -> object:
    """A key that is equal for entries whose `read` reaches each other's bytes."""
    if not entry.view.span:
        return id(entry)
    if entry.tensor is not None and (entry.tensor.is_cpu or entry.access.source == "live"):
        return _torch.storage_key(entry.tensor)
    return entry.view.device, entry.access.source == "witnessed"


def tensor_in(memory: torch.Tensor, entry: Entry) -> torch.Tensor:
    return replace(entry.view, strides=entry.strides).over(memory.untyped_storage(), entry.offset)
