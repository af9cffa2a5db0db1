"""What is remembered of the batches that loaders have handed out. No batch is kept alive."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from saferepr._watch.batches.datasets import Identity, Key
from saferepr._watch.batches.fingerprints import Fingerprint

# The host is at most about a thousand launches ahead of the device.
_MOST_BATCHES, _FEWEST_BATCHES = 1024, 8
_MOST_RECORDS = 32_768


@dataclass(frozen=True, eq=False)
class Batch:
    dataset: Identity  # The indices are those of this data set, which lies under any Subset.
    purpose: str | None  # A framework drew the batch for this, such as "training".
    indices: tuple[Key, ...] | None  # A stream has none, and neither has a batch past the budget.
    worker: int | None  # This worker's stream gave the batch.
    number: int | None  # Batches count from 0 in each pass over the loader, or over that stream.
    tensors: list[tuple[Fingerprint, tuple[int, ...]]]  # Each comes with its shape.
    is_stacked: bool  # Row n of every tensor is known to be the nth record.
    packed_fields: bytes  # These describe the records that a collate_fn was given, in order.


class Batches:
    def __init__(self) -> None:
        self._recent: deque[Batch] = deque()
        self._records = 0

    def add(self, batch: Batch) -> None:
        self._recent.append(batch)
        self._records += len(batch.indices or ())
        while len(self._recent) > (
            _MOST_BATCHES if self._records <= _MOST_RECORDS else _FEWEST_BATCHES
        ):
            self._records -= len(self._recent.popleft().indices or ())

    def recent(self) -> list[Batch]:
        """The remembered batches, oldest first."""
        return list(self._recent.copy())
