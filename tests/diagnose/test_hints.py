import math

import pytest
import torch
import torch.nn.functional as F
from support.faults import cuda

import saferepr

pytestmark = pytest.mark.cuda


def scores(classes, rows=3):
    return torch.ones(rows, classes).cuda()


def rounded_ids():
    return torch.arange(2048, 4096).half().long().cuda()


HINTS = [
    (lambda: F.embedding(cuda([1, 10]), scores(2, 10)), "10 is one past the last row"),
    (lambda: F.embedding(cuda([1, 99]), scores(2, 10)), "needs at least 100 rows"),
    (lambda: scores(4).gather(1, cuda([[4]])), "4 is one past the end"),
    (lambda: F.cross_entropy(scores(3), cuda([1, 2, 3])), "if they start at 1, subtract 1"),
    (lambda: F.cross_entropy(scores(3), cuda([0, 2, 3])), "needs at least 4 outputs"),
    (
        lambda: F.cross_entropy(scores(3), cuda([0, 255, -100])),
        "255 usually marks labels to ignore",
    ),
    (
        lambda: F.cross_entropy(scores(3), cuda([0, 1, -100]), ignore_index=0),
        "but ignore_index is 0",
    ),
    (lambda: scores(4).gather(1, cuda([[-100]])), "-100 marks labels to ignore"),
    (
        lambda: F.embedding(torch.arange(12).cuda(), scores(2, 8)),
        "these look like positions, up to 11",
    ),
    (lambda: scores(2, 4096)[rounded_ids()], "every index is a float16 number"),
    (lambda: scores(2)[cuda([math.nan]).long()], "what NaN or infinity becomes"),
    (lambda: torch.multinomial(cuda([math.nan, 1.0]), 1), "the NaN was made before this operator"),
    (lambda: torch.multinomial(cuda([0.0, 0.0]), 1), "masked out or underflowed"),
    (lambda: F.binary_cross_entropy(cuda([3.0]), cuda([1.0])), "if these are logits"),
    (lambda: scores(4)[cuda([1, 77])], None),
    (lambda: F.embedding(cuda([-3]), scores(2)), None),
]


def diagnosis_of(call):
    saferepr.install()
    with pytest.raises(RuntimeError) as caught:
        call()
        torch.cuda.synchronize()
    return saferepr.diagnose(caught.value).to_dict()


@pytest.mark.parametrize(("call", "hint"), HINTS, ids=[str(hint) for _, hint in HINTS])
def test_a_hint_comes_only_from_evidence(call, hint):
    found = diagnosis_of(call)
    assert found["kind"] == "bad-operand"
    assert hint in found["hint"] if hint else found["hint"] is None


def test_a_weight_that_an_earlier_step_made_nan_is_named():
    def step():
        net = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Sigmoid()).cuda()
        net[0].bias.data.fill_(math.nan)
        F.binary_cross_entropy(net(scores(2, 1)), cuda([[1.0]]))
        torch.cuda.synchronize()

    assert diagnosis_of(step)["hint"].startswith("net[0].bias already holds NaN")
