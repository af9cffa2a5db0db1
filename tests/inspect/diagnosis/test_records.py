import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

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
    words = "record 37 of the loader's data set" if kind == "fetched ahead" else ".dataset[37]"
    assert words in str(diagnosis)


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


class Sorting(TensorDataset):
    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


def test_a_getitems_that_may_reorder_leaves_only_the_batch_certain():
    saferepr.install()
    loader = DataLoader(Sorting(*labelled().tensors), 8, sampler=range(63, -1, -1))
    assert diagnosis_after(loader, classify).to_dict()["records"] == list(range(32, 40))


@pytest.mark.parametrize(("dtype", "length"), [(torch.uint16, 600), (torch.uint8, 1_200_000)])
def test_any_dtype_and_millions_of_bad_values_give_their_records(dtype, length):
    saferepr.install()
    tokens = torch.randint(10, (4, length), dtype=torch.uint8)
    tokens[2:] = 50
    loader = DataLoader(TensorDataset(tokens.to(dtype)), 3, sampler=[3, 0, 2])
    found = diagnosis_after(loader, lambda ids: embed(ids.long())).to_dict()
    assert found["records"] == [2, 3]


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for place, record in enumerate(labelled()):
            if worker is None or place % 2 == worker.id:
                yield record


@pytest.mark.parametrize(
    ("options", "place"),
    [
        ({}, "row 5 of batch 4"),
        ({"num_workers": 2}, "row 2 of batch 2 of worker 1"),
        ({"collate_fn": lambda records: default_collate(records)}, "row 5 of batch 4"),
    ],
)
def test_a_stream_gives_the_worker_the_batch_and_the_row(options, place):
    saferepr.install()
    diagnosis = diagnosis_after(DataLoader(Stream(), 8, **options), classify)
    assert f"record    {place} (counting from 0) from loader.dataset" in str(diagnosis)
    assert diagnosis.to_dict()["records"] is None


def test_past_the_budget_the_batch_is_named_and_not_the_record():
    saferepr.install()
    labels = torch.arange(4000) % 10
    labels[2500] = 10
    loader = DataLoader(TensorDataset(labels), 2000, collate_fn=lambda r: default_collate(r))
    assert diagnosis_after(loader, embed).to_dict()["records"] == list(range(2000, 4000))


def test_a_batch_is_not_blamed_for_weights_that_were_nan_before_it():
    saferepr.install()
    model = torch.nn.Linear(10, 3).cuda()
    model.bias.data.fill_(torch.nan)

    def sample(x):
        return torch.multinomial(model(x).softmax(-1), 1)

    found = diagnosis_after(([x.cuda()] for x, _ in DataLoader(labelled(), 8)), sample).to_dict()
    assert found["records"] is None and found["hint"].startswith("model.bias already holds NaN")


def test_a_batch_is_not_blamed_for_a_nan_parameter_outside_any_module():
    saferepr.install()
    weight = torch.nn.Parameter(torch.full((10, 3), torch.nan, device="cuda"))
    with pytest.raises(RuntimeError) as caught:
        for x, _ in DataLoader(labelled(), 8):
            x = x.cuda()
            torch.multinomial((x @ weight).softmax(-1), 1).tolist()
    diagnosis = saferepr.diagnose(caught.value)
    assert diagnosis.to_dict()["records"] is None and "weight already holds NaN" in str(diagnosis)


def with_an_earlier_batch(batches):
    for step, (x, y) in enumerate(batches):
        x, y = x.cuda(), y.cuda()
        if step == 0:
            first = y
        F.cross_entropy(x, first + 10 * (step == 2)).item()


def with_random_labels(batches):
    for x, y in batches:
        x, y = x.cuda(), y.cuda()
        F.cross_entropy(x, torch.randint(10, 12, (len(y),), device=y.device)).item()


def with_a_counter(batches):
    step = 0
    for x, y in batches:
        x, y = x.cuda(), y.cuda()
        x[torch.arange(8).cuda(), y + 10 * (step == 2)] = 1
        step += 1  # noqa: SIM113


def test_a_computed_operand_gets_a_batch_only_if_the_source_shows_that_it_came_from_it():
    saferepr.install("guard")
    expected = {with_an_earlier_batch: None, with_random_labels: None}
    for train, records in (expected | {with_a_counter: list(range(16, 24))}).items():
        loader = DataLoader(labelled(), 8)
        assert diagnosis_after([[loader]], train).to_dict()["records"] == records, train
