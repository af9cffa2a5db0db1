"""Notes each batch that a DataLoader hands out, with its records' indices."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset, dataloader, default_collate

from saferepr._base import _torch
from saferepr._base.contain import contained
from saferepr._base.hooking.patches import Patches
from saferepr._base.hooking.side_table import SideTable
from saferepr._base.hooking.untraced import untraced
from saferepr._base.private_names import RECORDS
from saferepr._base.state import session
from saferepr._base.walking import is_a
from saferepr._watch.batches.batches import Batch, Batches
from saferepr._watch.batches.collating import Collated, noting
from saferepr._watch.batches.datasets import Identity, Key, keeps_order, keys_in, under_subsets
from saferepr._watch.batches.fingerprints import tensors_of_batch
from saferepr._watch.batches.like_importlib_bootstrap import followed_by
from saferepr._watch.batches.purposes import purpose_of_drawing

_patches = Patches()


class _Drawing:
    """What is known of one iterator."""

    def __init__(self) -> None:
        self.asked: dict[int, list[Key] | None] = {}  # Each task's indices wait for its batch.
        self.handed_out: Counter[int | None] = Counter()  # Batches are counted for each worker.
        self.purpose: str | None = None
        self.packed_fields = b""

    def keep_fields(self, batch: object, packed_fields: bytes) -> object:
        self.packed_fields = packed_fields
        return batch


class _Drawings(SideTable[object, _Drawing]):
    """Each drawing goes by its iterator, or by the fetcher of one that has no workers."""

    def of(self, iterator: Any) -> _Drawing:
        key = vars(iterator).get("_dataset_fetcher", iterator)
        return self.get(key) or self.add(key, _Drawing())


def start() -> None:
    """Hook the loaders for good, since a running one's batches must still be unwrapped."""
    private: Any = dataloader
    alone, with_workers = _iterator_classes()
    _patches.wrap(alone, "_next_data", functools.partial(followed_by, _note_batch))
    _patches.wrap(with_workers, "_process_data", functools.partial(followed_by, _note_batch))
    base = private._BaseDataLoaderIter
    _patches.wrap(base, "_next_index", functools.partial(followed_by, _note_index))
    # A collate_fn may reorder or drop records, so they are fingerprinted on their way into it.
    _intercept(private._utils.fetch._BaseDatasetFetcher, "collate_fn", _collate_here)
    _intercept(with_workers, "_collate_fn", _collate_in_workers)


def _iterator_classes() -> tuple[type, type]:
    return dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter


def _is_watched(iterator: object) -> bool:
    """Whether an iterator's batches are noted. A subclass may hand them out in another way."""
    return session.settings.watches and any(type(iterator) is cls for cls in _iterator_classes())


def _intercept(cls: type, name: str, replacement_of: Callable[[Any, Any], object]) -> None:
    """Let reads of an attribute pass through `replacement_of`. What is stored stays as it is."""

    def replaced(holder: object, stored: object) -> object:
        with contained(RECORDS.title):
            return stored if stored is default_collate else replacement_of(holder, stored)
        return stored

    def read(holder: object) -> object:
        if name not in vars(holder):
            raise AttributeError(name)
        return untraced(replaced, holder, vars(holder)[name])

    def write(holder: object, value: object) -> None:
        vars(holder)[name] = value

    def delete(holder: object) -> None:
        del vars(holder)[name]

    for accessor in (read, write, delete):
        _torch.hide_from_dynamo(accessor)
    _patches.set(cls, name, property(read, write, delete))


def _collate_here(fetcher: Any, collate: object) -> object:
    drawing = session.part(_Drawings).get(fetcher)
    if drawing is None or not (session.settings.watches and fetcher.auto_collation):
        return collate
    return noting(collate, drawing.keep_fields)


def _collate_in_workers(iterator: Any, collate: object) -> object:
    is_starting_workers = "_send_idx" not in vars(iterator)
    if not (is_starting_workers and _is_watched(iterator) and iterator._auto_collation):
        return collate
    return noting(collate, Collated)


def _note_index(index: object, iterator: Any) -> object:
    with contained(RECORDS.title):
        if _is_watched(iterator):
            drawing, task = session.part(_Drawings).of(iterator), getattr(iterator, "_send_idx", -1)
            if task == 0:  # Persistent workers begin a new pass.
                drawing.asked.clear()
            with _torch.NoTorchFunction(), _torch.NoTorchDispatch():
                drawing.asked[task] = keys_in(index, iterator._auto_collation)
    return index


def _note_batch(result: object, iterator: Any, *from_worker: Any) -> object:
    batch, packed_fields = result if type(result) is Collated else (result, b"")
    with contained(RECORDS.title):
        if _is_watched(iterator):
            drawing = session.part(_Drawings).of(iterator)
            packed_fields, drawing.packed_fields = packed_fields or drawing.packed_fields, b""
            worker = from_worker[1] if len(from_worker) > 1 else None
            with _torch.NoTorchFunction(), _torch.NoTorchDispatch():
                _remember(iterator, drawing, batch, packed_fields, worker)
    return batch


def _remember(
    iterator: Any, drawing: _Drawing, batch: object, packed_fields: bytes, worker: int | None
) -> None:
    is_stream = is_a(iterator._dataset, IterableDataset)
    worker = worker if is_stream else None
    if not iterator._num_yielded:
        drawing.handed_out.clear()
    if not drawing.handed_out:
        drawing.purpose = purpose_of_drawing()
    has_seen_all = drawing.handed_out.total() == iterator._num_yielded
    number = drawing.handed_out[worker] if has_seen_all else None
    drawing.handed_out[worker] += 1
    keys = _take_keys(iterator, drawing)
    dataset, keys = under_subsets(iterator._dataset, None if is_stream else keys)
    is_in_order = iterator._auto_collation and (is_stream or keeps_order(dataset))
    noted = Batch(
        dataset=Identity(dataset),
        purpose=drawing.purpose,
        indices=tuple(keys) if keys else None,
        worker=worker,
        number=number,
        tensors=tensors_of_batch(batch),
        is_stacked=is_in_order and vars(iterator)["_collate_fn"] is default_collate,
        packed_fields=packed_fields if is_in_order else b"",
    )
    session.part(Batches).add(noted)


def _take_keys(iterator: Any, drawing: _Drawing) -> list[Key] | None:
    """The indices of the batch that just arrived, or None if a failed fetch hides them."""
    running = {*getattr(iterator, "_task_info", ()), getattr(iterator, "_send_idx", None)}
    ended = [drawing.asked.pop(task) for task in list(drawing.asked) if task not in running]
    return ended[0] if len(ended) == 1 else None
