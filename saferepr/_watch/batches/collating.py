"""Fingerprints the records on their way into a `collate_fn`, which may reorder or drop them.

This also runs in a loader's workers, so the fingerprints travel with the batch.
"""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from saferepr._base.contain import contained
from saferepr._base.hooking.untraced import untraced
from saferepr._base.views import plain_torch
from saferepr._watch.batches.fingerprints import Fingerprint, fields_of, fingerprint_of_field

RECORDS = "naming records"

_LARGEST_BATCH = 1024


class Collated(NamedTuple):
    batch: object
    packed_fields: bytes  # Pinning would walk through anything else.

    @property
    def fields(self) -> list[list[Fingerprint]]:
        found: list[list[Fingerprint]] = pickle.loads(self.packed_fields)
        return found


class NotingCollate:
    def __init__(self, collate: Callable[[Any], object]) -> None:
        self._collate = collate

    def __call__(self, records: Any) -> Collated:
        packed = untraced(_packed_fields, records)
        try:
            return untraced(Collated, self._collate(records), packed)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise


def _packed_fields(records: object) -> bytes:
    """Only a field that every record has is of use."""
    with contained(RECORDS), plain_torch():
        if type(records) is list and len(records) <= _LARGEST_BATCH:
            by_path: dict[object, list[Fingerprint]] = defaultdict(list)
            for record in records:
                for path, value in fields_of(record):
                    if found := fingerprint_of_field(value):
                        by_path[path].append(found)
            return pickle.dumps([field for field in by_path.values() if len(field) == len(records)])
    return pickle.dumps([])
