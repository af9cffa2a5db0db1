import gc
import traceback
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

import saferepr

pytestmark = pytest.mark.cuda

BAD = 37


def labelled():
    labels = torch.arange(64) % 10
    labels[BAD] = 10
    return TensorDataset(torch.randn(64, 10), labels)


class Sentences(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        ids = [(index * n) % 10 for n in range(3 + index % 5)]
        return {"ids": [*ids[:-1], 10] if index == BAD else ids, "length": 10}


def padded(records, **options):
    return [pad_sequence([torch.tensor(record["ids"]) for record in records], **options)]


def by_length(records):
    return padded(sorted(records, key=lambda record: -len(record["ids"])), batch_first=True)


def joined(records):
    return [torch.tensor([index for record in records for index in record["ids"]])]


def classify(scores, labels):
    return F.cross_entropy(scores.cuda(non_blocking=True), labels.cuda(non_blocking=True))


def classify_pinned(scores, labels):
    """The copies block, since torch aborts if it frees a batch in flight on a dead device."""
    return classify(scores.cuda(), labels.cuda())


def embed(ids):
    return F.embedding(ids.cuda(), torch.ones(10, 2).cuda())


def diagnosis_after(loader, use):
    with pytest.raises(RuntimeError, match=r"CUDA|out of range") as caught:
        for batch in loader:
            use(*batch)
        torch.cuda.synchronize()
    return saferepr.diagnose(caught.value)


LOADERS = {
    "plain": (lambda: DataLoader(labelled(), 8), classify),
    "shuffled": (lambda: DataLoader(labelled(), 8, shuffle=True), classify),
    "workers": (lambda: DataLoader(labelled(), 4, True, num_workers=2), classify),
    "pinned": (
        lambda: DataLoader(labelled(), 4, True, num_workers=2, pin_memory=True),
        classify_pinned,
    ),
    "out of order": (lambda: DataLoader(labelled(), 4, num_workers=2, in_order=False), classify),
    "subsets": (
        lambda: DataLoader(Subset(Subset(labelled(), range(20, 60)), [3, 17, 9]), 2),
        classify,
    ),
    "fetched ahead": (lambda: list(DataLoader(labelled(), 8, shuffle=True)), classify),
    "unbatched": (lambda: DataLoader(labelled(), None), classify),
    "time first": (lambda: DataLoader(Sentences(), 8, True, collate_fn=padded), embed),
    "sorted": (
        lambda: DataLoader(Sentences(), 8, True, collate_fn=by_length, num_workers=1),
        embed,
    ),
    "joined": (lambda: DataLoader(Sentences(), 8, collate_fn=joined, pin_memory=True), embed),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_record_is_named(kind):
    saferepr.install()
    make, use = LOADERS[kind]
    diagnosis = diagnosis_after(make(), use)
    assert diagnosis.to_dict()["records"] == [BAD]
    assert f"  record    dataset[{BAD}]" in str(diagnosis)


def test_the_guard_names_it_too():
    saferepr.install("guard")
    assert diagnosis_after(DataLoader(labelled(), 8, True), classify).to_dict()["records"] == [BAD]


def shifted(records):
    return [default_collate(records[::-1])[1] + 1]


def test_where_a_collate_fn_has_changed_the_values_only_the_batch_is_certain():
    saferepr.install()
    data = TensorDataset(torch.ones(64), (torch.arange(64) == BAD) * 9)
    diagnosis = diagnosis_after(DataLoader(data, 8, collate_fn=shifted), embed)
    assert diagnosis.to_dict()["records"] == list(range(32, 40))
    assert "this batch has the records 32, 33, " in str(diagnosis)


def test_where_the_operand_is_computed_only_the_batch_is_certain():
    saferepr.install()

    def use(labels):
        return F.embedding(labels + labels // 10, torch.ones(10, 2).cuda())

    batches = ([labels.cuda()] for _, labels in DataLoader(labelled(), 8))
    assert diagnosis_after(batches, use).to_dict()["records"] == list(range(32, 40))


def test_a_fault_that_has_nothing_to_do_with_the_last_batch_names_none():
    saferepr.install()

    def train_and_then_fault():
        for batch in DataLoader(Subset(labelled(), range(16)), 8):
            scores = batch[0].cuda()
        return embed(torch.tensor([1, 12])), scores

    assert diagnosis_after([()], train_and_then_fault).to_dict()["records"] is None


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_gives_the_same_batches_errors_and_random_numbers_and_keeps_none(workers):
    def run():
        torch.manual_seed(0)
        loader = DataLoader(Sentences(), 8, True, collate_fn=by_length, num_workers=workers)
        batches = [ids.tolist() for [ids] in loader]
        first = weakref.ref(next(iterator := iter(loader))[0])
        with pytest.raises(TypeError) as caught:
            next(iter(DataLoader(range(4), 2, collate_fn=by_length, num_workers=workers)))
        files = [frame.filename for frame in traceback.extract_tb(caught.tb)]
        alive = weakref.ref(iterator)
        del iterator
        return batches, torch.rand(1).item(), first(), alive(), files, str(caught.value)

    gc.disable()
    stock = run()
    saferepr.install()
    assert run() == stock
