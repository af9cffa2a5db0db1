"""A healthy program's loaders cannot tell that their batches are being noted."""

import gc
import sys
import traceback
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

import saferepr
from saferepr._base.state import session
from saferepr._watch.batches.batches import Batches

pytestmark = pytest.mark.cuda


def is_as_in_stock(run):
    gc.disable()
    stock = run()
    saferepr.install()
    assert run() == stock
    assert session.part(Batches).recent()


def reversing(records):
    return [torch.tensor([record["ids"] for record in reversed(records)])]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_gives_the_same_batches_errors_and_random_numbers_and_keeps_none(workers):
    def run():
        torch.manual_seed(0)
        data = [{"ids": [n, n + 1]} for n in range(32)]
        loader = DataLoader(data, 8, True, collate_fn=reversing, num_workers=workers)
        batches = [ids.tolist() for [ids] in loader]
        first = weakref.ref(next(iterator := iter(loader))[0])
        stored = [vars(iterator), vars(getattr(iterator, "_dataset_fetcher", iterator))]
        stored = [{name: type(value) for name, value in each.items()} for each in stored]
        assert iterator._collate_fn is reversing
        with pytest.raises(TypeError) as caught:
            next(iter(DataLoader(range(4), 2, collate_fn=reversing, num_workers=workers)))
        files = [frame.filename for frame in traceback.extract_tb(caught.tb)]
        # Python 3.10 shows the wrappers in a traceback, which a worker's message includes.
        trace = (files, str(caught.value)) if sys.version_info >= (3, 11) else None
        alive = weakref.ref(iterator)
        del iterator
        return batches, torch.rand(1).item(), first(), alive(), stored, trace

    is_as_in_stock(run)


def test_warnings_point_at_the_same_lines():
    def warning(records):
        for level in range(1, 6):
            warnings.warn(f"level {level}", stacklevel=level)
        return records

    def run():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(DataLoader(range(2), 2, collate_fn=warning))
        return [(each.filename, each.lineno) for each in caught]

    is_as_in_stock(run)


def test_none_of_the_users_code_runs_and_none_of_their_objects_is_kept():
    def run():
        calls = []

        def spy(name, result):
            return lambda *args: calls.append(name) or result

        class Meta(type):
            __eq__, __hash__ = spy("class ==", False), spy("class hash", 1)

        class Spy(metaclass=Meta):
            __class__ = property(spy("class", object))
            __getitem__, __len__, tolist = spy("item", 0), spy("len", 2), spy("tolist", [0])
            __iter__ = spy("iter", iter(()))
            __hash__, __index__, __float__ = spy("hash", 1), spy("index", 0), spy("float", 1.0)

        class Scaled(torch.Tensor):
            numel, detach, double = spy("numel", 1), spy("detach", 0), spy("double", 0)

        record = {"a": [1, Spy()], Spy(): Spy(), "b": torch.ones(2).as_subclass(Scaled)}
        record["c"] = np.empty(1, object)
        record["c"].fill(Spy())
        data = Subset([record], Spy())
        list(DataLoader(data, 2, collate_fn=lambda records: records[0]))
        list(DataLoader([record], 1, sampler=[Spy()], collate_fn=list))
        list(DataLoader(table := torch.ones(4), 2, collate_fn=default_collate))
        torch.utils.swap_tensors(table, torch.zeros(4))
        alive = [weakref.ref(data), weakref.ref(Spy)]
        del data, record, Spy
        gc.collect()
        return calls, [each() for each in alive]

    is_as_in_stock(run)


def test_odd_batches_and_samplers_pass_unharmed():
    odd = [torch.ones(2).to_sparse(), torch.ones(2, device="meta"), torch.ones(0), 10**400, None]
    odd += [torch.ones(2, dtype=torch.cfloat), torch.ones(2000).to(torch.float8_e5m2), [10**400]]
    odd += [torch.ones(2000, dtype=torch.uint64), np.array(["text"]), np.datetime64(1, "s")]

    def run():
        loaders = [DataLoader([odd_one] * 2, 2, collate_fn=list) for odd_one in odd]
        data = TensorDataset(torch.arange(8))
        for indices in (np.arange(4), torch.arange(4), range(4), (0, 1)):
            loaders += [DataLoader(Subset(data, indices), batch_sampler=[[0, 1]])]
            loaders += [DataLoader(data, batch_sampler=[indices])]
        return [len(list(loader)) for loader in loaders]

    is_as_in_stock(run)


def test_what_is_kept_of_a_batch_does_not_grow_with_its_records():
    saferepr.install()
    record = {name: [(0.5, 1.0, 2.0)] * 8 for name in "abcdefgh"} | {"long": list(range(9000))}
    tracemalloc.start()
    for _ in DataLoader([record] * 256, 64, collate_fn=len):
        pass
    assert tracemalloc.get_traced_memory()[0] < 4 * 32_000


@pytest.mark.cuda
def test_a_batch_of_bytes_is_never_copied_whole_into_wider_numbers():
    saferepr.install()
    loader = DataLoader([torch.ones(3, 512, 512, dtype=torch.uint8)], batch_size=None)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as seen:
        next(iter(loader))
    assert 0 < max(event.cpu_memory_usage for event in seen.events()) < 128 << 10
