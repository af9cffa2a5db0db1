import sys

import pytest
import torch
from torch import nn

import saferepr

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 records no columns"),
]


def ones(device, *shape):
    return torch.ones(shape or (2,), device=device)


class Split(nn.Module):
    def __init__(self, first, second, shift):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2).to(first), nn.Linear(2, 2).to(second)
        self.shift = ones(shift)

    def forward(self, x):
        hidden = self.first(x)
        return self.second(hidden.to(self.second.weight.device)) + self.shift


def batch_not_moved():
    model, batch = nn.Linear(2, 2).cuda(), {"x": ones("cpu", 1, 2)}
    return model(batch["x"])


def unnamed_input():
    model, x = nn.Linear(2, 2).cuda(), ones("cpu", 1, 2)
    return model(x * 2)


def plain_attribute():
    return Split("cuda:0", "cuda:0", "cpu")(ones("cuda:0"))


def innocent_tensor_on_the_line():
    scale, x, y = ones("cpu"), ones("cuda:0"), ones("cpu")
    return scale.sum() * torch.cat([x, y])


def attribute_left_on_first_gpu():
    return Split("cuda:1", "cuda:1", "cuda:0")(ones("cuda:1"))


def attribute_beside_a_layer():
    return Split("cuda:0", "cuda:1", "cuda:0")(ones("cuda:0"))


def two_gpus():
    total, count = ones("cuda:1").sum(), ones("cuda:0").sum()
    return total / count


def between_layers():
    model = nn.Sequential(nn.Linear(2, 2).to("cuda:0"), nn.Linear(2, 2).to("cuda:1"))
    return model(ones("cuda:0", 1, 2))


def two_results():
    x = ones("cpu")
    return x.cuda() * 2 + x * 2


def index_on_second_gpu():
    x, rows, columns = ones("cuda:0", 2, 2), ones("cpu").long(), ones("cuda:1").long()
    return x[rows, columns]


def values_beside_an_index():
    x, index, values = ones("cuda:0"), ones("cpu").long(), ones("cpu")
    x[index] = values


def state_beside_batch_sizes():
    packed = nn.utils.rnn.pack_padded_sequence(ones("cuda:0", 2, 1, 2), [2])
    rnn, state = nn.GRU(2, 2).cuda(), ones("cpu", 1, 1, 2)
    return rnn(packed, state)


def tied_weight():
    model = nn.ModuleDict({"head": nn.Linear(2, 2), "body": nn.Sequential(nn.Embedding(2, 2))})
    model.body[0].weight, ids = model.cuda().head.weight, ones("cpu").long()
    model.forward = model.body.forward
    return model(ids)


def mask_not_moved():
    x, mask = ones("cuda:0"), ones("cpu").bool()
    return x.masked_fill(mask, 0)


# Each has its headline, and the side that is blamed.
ON_ONE_GPU = {
    batch_not_moved: ("batch['x'] is on cpu, but model.weight is on cuda:0", "batch['x']"),
    unnamed_input: ("x * 2 is on cpu, but model.weight is on cuda:0", "x * 2"),
    plain_attribute: ("self.shift is on cpu, but self.second(hidden.to(", "self.shift"),
    innocent_tensor_on_the_line: ("y is on cpu, but x is on cuda:0", "y"),
    values_beside_an_index: ("values is on cpu, but x is on cuda:0", "values"),
    state_beside_batch_sizes: ("state is on cpu, but packed.data is on cuda:0", "state"),
    tied_weight: ("ids is on cpu, but model.body[0].weight is on cuda:0", "ids"),
    mask_not_moved: ("mask is on cpu, but x is on cuda:0", "mask"),
    two_results: ("tensors on different devices meet in one operator", None),
}
ON_TWO_GPUS = {
    attribute_left_on_first_gpu: ("self.shift is on cuda:0, but self.second(", "self.shift"),
    attribute_beside_a_layer: ("self.second(hidden.to(", None),
    index_on_second_gpu: ("x is on cuda:0, but columns is on cuda:1", None),
    two_gpus: ("total is on cuda:1, but count is on cuda:0", None),
    between_layers: ("the input of Linear is on cuda:0, but model[1].weight is on cuda:1", None),
}


@pytest.mark.parametrize("cases", [ON_ONE_GPU, ON_TWO_GPUS], ids=["one GPU", "two GPUs"])
def test_the_operands_that_met_are_named_and_one_is_blamed_only_on_evidence(cases, monkeypatch):
    monkeypatch.setenv("CUDARIG_DEVICES", "2")
    if cases is ON_TWO_GPUS and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for call, (headline, blamed) in cases.items():
        with pytest.raises(RuntimeError) as caught:
            call()
        diagnosis = saferepr.diagnose(caught.value)
        assert str(diagnosis).startswith(f"saferepr: {headline}"), str(diagnosis)
        assert diagnosis.to_dict()["kind"] == "device-mismatch"
        assert diagnosis.to_dict()["operand"] == blamed, str(diagnosis)
