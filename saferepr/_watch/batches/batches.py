"""What is remembered of the batches that loaders have handed out. No batch is kept alive."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from saferepr._watch.batches.fingerprints import Fingerprint

# The host is at most about a thousand launches ahead of the device.
_MOST_BATCHES, _FEWEST_BATCHES = 1024, 8
_MOST_RECORDS = 32_768


@dataclass(frozen=True, eq=False)
class Batch:
    dataset: weakref.ref[object] | None  # This is the one under any Subset.
    indices: Sequence[int | str]
    tensors: dict[Fingerprint, tuple[int, ...]]  # It holds the shape of each.
    is_in_order: bool  # Row n of every tensor is known to be the nth record.
    # Where a collate_fn made the batch, this has each field of the records that it was given.
    fields: list[list[Fingerprint]]


class Batches:
    def __init__(self) -> None:
        self._recent: deque[Batch] = deque()
        self._records = 0

    def add(self, batch: Batch) -> None:
        self._recent.append(batch)
        self._records += len(batch.indices)
        while len(self._recent) > (
            _MOST_BATCHES if self._records <= _MOST_RECORDS else _FEWEST_BATCHES
        ):
            self._records -= len(self._recent.popleft().indices)

    def holding(self, wanted: Fingerprint) -> list[Batch]:
        return [batch for batch in self._recent.copy() if wanted in batch.tensors]

    def have_a_tensor_of(self, elements: int) -> bool:
        recent = self._recent.copy()
        return any(found.elements == elements for batch in recent for found in batch.tensors)
