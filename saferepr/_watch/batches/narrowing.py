"""From the bad elements of a batch's tensor to the records that held them."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from saferepr._watch.batches.batches import Batch
from saferepr._watch.batches.fingerprints import Fingerprint, checksum_of


def places_in(batch: Batch, values: torch.Tensor, is_bad: torch.Tensor) -> list[int] | None:
    """The places of those records in the batch, if the evidence tells.

    `values` and `is_bad` have the shape that the tensor had in the batch.
    """
    if batch.is_in_order and values.dim() and len(values) == len(batch.indices):
        return _bad_rows(is_bad)
    for field in batch.fields:
        if len(field) == len(batch.indices):
            for places in _explanations(field, values, is_bad):
                return places
    return None


def _bad_rows(is_bad: torch.Tensor) -> list[int]:
    return [int(row) for row in is_bad.reshape(len(is_bad), -1).any(1).nonzero()]


def _explanations(
    field: list[Fingerprint], values: torch.Tensor, is_bad: torch.Tensor
) -> Iterator[list[int]]:
    """A field explains a tensor only if it accounts for all of it."""
    sizes = [each.elements for each in field]
    if sum(sizes) == values.numel():
        runs = zip(field, values.flatten().split(sizes), strict=True)
        if all(each.checksum == checksum_of(run) for each, run in runs):
            yield [n for n, run in enumerate(is_bad.flatten().split(sizes)) if run.any()]
    for axis in range(min(2, values.dim())):  # Some batches have time first.
        if values.shape[axis] <= len(field):
            rows = zip(values.movedim(axis, 0), is_bad.movedim(axis, 0), strict=True)
            found = [_owners(field, row.flatten(), bad.flatten()) for row, bad in rows]
            if None not in found:
                yield sorted({place for places in found for place in places or ()})


def _owners(field: list[Fingerprint], row: torch.Tensor, is_bad: torch.Tensor) -> list[int] | None:
    """The records whose values begin or end the row, and cover its bad ones. None if none fits."""
    fitting, guilty = False, []
    for size in {each.elements for each in field if each.elements <= len(row)}:
        for end in (slice(size), slice(-size, None)):
            wanted = Fingerprint(size, checksum_of(row[end]))
            places = [place for place, each in enumerate(field) if each == wanted]
            fitting |= bool(places)
            guilty += places if is_bad[end].any() else []
    # A bad value outside every record is the collate_fn's own padding.
    return guilty if fitting and (guilty or not is_bad.any()) else None
