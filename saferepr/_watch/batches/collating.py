"""Fingerprints the records on their way into a `collate_fn`, which may reorder or drop them.

This also runs in a loader's workers, from where the fingerprints travel with the batch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from saferepr._base import _torch
from saferepr._base.contain import contained
from saferepr._base.private_names import RECORDS
from saferepr._watch.batches.fingerprints import pack_fields
from saferepr._watch.batches.like_importlib_bootstrap import collate_between


class Collated(NamedTuple):
    batch: object
    packed_fields: bytes  # Pinning would walk through anything else.


def noting(collate: object, deliver: Callable[[object, bytes], object]) -> Callable[..., object]:
    """A collate_fn that returns what `deliver` makes of the batch and its records' fields."""
    return functools.partial(collate_between, _packed, collate, deliver)


def _packed(records: object) -> bytes:
    with contained(RECORDS.title), _torch.NoTorchFunction(), _torch.NoTorchDispatch():
        return pack_fields(records)
    return b""
