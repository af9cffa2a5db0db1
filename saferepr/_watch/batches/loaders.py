"""Notes each batch that a map-style DataLoader hands out, with its records' indices."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset, Subset, dataloader, default_collate

from saferepr._base.contain import contained
from saferepr._base.hooking.patches import Patches
from saferepr._base.hooking.untraced import untraced
from saferepr._base.interrupts import ignoring
from saferepr._base.state import session
from saferepr._base.views import plain_torch
from saferepr._watch.batches.batches import Batch, Batches
from saferepr._watch.batches.collating import RECORDS, Collated, NotingCollate
from saferepr._watch.batches.fingerprints import fields_of, fingerprint_of, has_fingerprint

_ITERATORS = (dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter)

_patches = Patches()


class _Asked(weakref.WeakKeyDictionary[object, dict[int, object]]):
    """The indices that each iterator has asked for and not yet handed out, by their task."""


def start() -> None:
    """It is never undone, since a running loader's batches must still be unwrapped."""
    for iterator in _ITERATORS:
        _patches.wrap(iterator, "_next_data", functools.partial(_followed_by, _note_batch))
    base = dataloader._BaseDataLoaderIter
    _patches.wrap(base, "_next_index", functools.partial(_followed_by, _note_index))
    _patches.wrap(base, "__init__", functools.partial(_followed_by, _note_iterator))


def _followed_by(note: Callable[[Any, Any], object], method: Any) -> Callable[..., object]:
    @functools.wraps(method)
    def followed(iterator: object, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        try:
            result = method(iterator, *args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        return untraced(note, iterator, result)

    return followed


def _note_iterator(iterator: Any, result: None) -> None:
    with contained(RECORDS):
        is_map_style = not isinstance(iterator._dataset, IterableDataset)
        if session.settings.watches and is_map_style and type(iterator) in _ITERATORS:
            session.part(_Asked)[iterator] = {}
            if iterator._auto_collation and iterator._collate_fn is not default_collate:
                iterator._collate_fn = NotingCollate(iterator._collate_fn)


def _note_index(iterator: Any, index: object) -> object:
    with contained(RECORDS):
        if (asked := session.part(_Asked).get(iterator)) is not None:
            # A sampler may fill the same list again.
            asked[getattr(iterator, "_send_idx", -1)] = index[:] if type(index) is list else index
    return index


def _note_batch(iterator: Any, result: object) -> object:
    data, collated = (result.batch, result) if type(result) is Collated else (result, None)
    with contained(RECORDS):
        index = _take_index(iterator)
        if index is not None and session.settings.watches:
            with plain_torch():
                _remember(iterator, index, data, collated)
    return data


def _take_index(iterator: Any) -> object:
    """That of the task that has ended. After one that failed there are two, and neither counts."""
    asked = session.part(_Asked).get(iterator, {})
    running = {*getattr(iterator, "_task_info", ()), getattr(iterator, "_send_idx", None)}
    ended = [asked.pop(task) for task in list(asked) if task not in running]
    return ended[0] if len(ended) == 1 else None


def _remember(iterator: Any, index: Any, data: object, collated: Collated | None) -> None:
    dataset: Any = iterator._dataset
    with ignoring(TypeError, IndexError):  # Its keys are neither numbers nor strings.
        keys = index.tolist() if hasattr(index, "tolist") else index
        keys = keys if isinstance(keys, (list, range)) else [keys]
        while type(dataset) is Subset:
            keys = [dataset.indices[key] for key in keys]
            dataset = dataset.dataset
        tensors = [value for _, value in fields_of(data) if has_fingerprint(value)]
        batch = Batch(
            dataset=weakref.ref(dataset) if type(dataset).__weakrefoffset__ else None,
            indices=[key if type(key) is str else operator.index(key) for key in keys],
            tensors={fingerprint_of(tensor): tuple(tensor.shape) for tensor in tensors},
            is_in_order=iterator._auto_collation and collated is None,
            fields=collated.fields if collated else [],
        )
        session.part(Batches).add(batch)
