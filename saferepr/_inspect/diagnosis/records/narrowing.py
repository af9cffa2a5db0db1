"""From the bad elements of a batch's tensor to the records that held them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch

from saferepr._watch.batches.batches import Batch
from saferepr._watch.batches.fingerprints import Fingerprint, checksum_of, unpack_fields


def places_in(batch: Batch, values: torch.Tensor, is_bad: torch.Tensor) -> list[int] | None:
    """The places of those records in the batch, if the evidence tells.

    `values` and `is_bad` have the shape that the tensor had in the batch.
    """
    if batch.is_stacked and values.dim() and len(values) == len(batch.indices or values):
        return [int(row) for row in is_bad.reshape(len(is_bad), -1).any(1).nonzero()]
    fields = unpack_fields(batch.packed_fields)
    whole = [field for field in fields if len(field) == len(batch.indices or field)]
    found = {tuple(places) for field in whole for places in _explanations(field, values, is_bad)}
    # Where two fields fit and disagree, one of them fits by chance.
    return list(found.pop()) or None if len(found) == 1 else None


def _explanations(
    field: list[Fingerprint], values: torch.Tensor, is_bad: torch.Tensor
) -> Iterator[list[int]]:
    """A field explains a tensor only if it accounts for all of it."""
    sizes = [each.elements for each in field]
    if sum(sizes) == values.numel():
        runs = zip(field, values.flatten().split(sizes), strict=True)
        if all(each.checksum == checksum_of(run) for each, run in runs):
            yield [n for n, run in enumerate(is_bad.flatten().split(sizes)) if run.any()]
            return
    if max(sizes) == 1:
        yield from _as_shuffled_numbers(field, values.flatten(), is_bad.flatten())
        return
    for axis in range(min(2, values.dim())):  # Some batches have time first.
        if values.shape[axis] <= len(field):
            rows = zip(values.movedim(axis, 0), is_bad.movedim(axis, 0), strict=True)
            found = [_owners(field, row.flatten(), bad.flatten()) for row, bad in rows]
            if None not in found:
                yield sorted({place for places in found for place in places or ()})


def _as_shuffled_numbers(
    field: list[Fingerprint], values: torch.Tensor, is_bad: torch.Tensor
) -> Iterator[list[int]]:
    """One equal number is no evidence, so every record's number must be there, and no other."""
    if len(values) == len(field):
        found = [Fingerprint(1, checksum_of(value)) for value in values]
        if Counter(found) == Counter(field):
            bad = {found[int(place)] for place in is_bad.nonzero()}
            yield [place for place, each in enumerate(field) if each in bad]


def _owners(field: list[Fingerprint], row: torch.Tensor, is_bad: torch.Tensor) -> list[int] | None:
    """The records whose values begin or end the row and cover its bad ones, if any fits."""
    for size in sorted({each.elements for each in field if each.elements <= len(row)})[::-1]:
        for end in (slice(size), slice(-size, None)):
            wanted = Fingerprint(size, checksum_of(row[end]))
            places = [place for place, each in enumerate(field) if each == wanted]
            # A bad value outside every record is the collate_fn's own padding.
            if places and is_bad[end].any() == is_bad.any():
                return places if is_bad.any() else []
    return None
