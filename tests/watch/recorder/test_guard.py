import pickle
import re

import pytest
import torch
from support.faults import cuda

import saferepr

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def guarded():
    saferepr.install("guard")


def test_the_error_is_raised_at_the_users_line_and_the_context_stays_usable():
    table = torch.ones(4, 2).cuda()
    with pytest.raises(saferepr.BadOperandError, match="index 9 is out of range") as caught:
        table[cuda([1, 9])]
    assert isinstance(caught.value, RuntimeError)
    found = caught.value.diagnosis.to_dict()
    assert (found["user"]["file"], found["user"]["line"]) == (__file__, caught.tb.tb_lineno)
    assert (found["value"], found["position"], found["count"]) == (9, [1], 1)
    assert found["allowed"] == {"min": -4, "max": 3, "also": None}
    assert table[cuda([1, -4])].sum().item() == 4
    assert saferepr.diagnose(caught.value) is caught.value.diagnosis


def test_a_refused_write_changes_nothing():
    target = torch.zeros(3).cuda()
    with pytest.raises(saferepr.BadOperandError):
        target[cuda([0, 3])] = 1
    assert target.tolist() == [0, 0, 0]


def test_a_large_operand_is_checked_on_the_device():
    index = torch.zeros(1 << 17, dtype=torch.long)
    index[-1] = 2**60
    with pytest.raises(saferepr.BadOperandError) as caught:
        torch.ones(2).cuda().gather(0, index.cuda())
    assert caught.value.diagnosis.to_dict()["value"] == str(2**60)


def test_the_error_can_cross_processes():
    with pytest.raises(saferepr.BadOperandError) as caught:
        torch.ones(2).cuda()[cuda([2])]
    copy = pickle.loads(pickle.dumps(caught.value))
    assert copy.diagnosis.to_dict() == caught.value.diagnosis.to_dict()


def test_an_index_that_was_changed_before_backward_is_refused_there():
    weights, index = torch.ones(3).cuda().requires_grad_(), cuda([1])
    loss = weights.gather(0, index).sum()
    index.data.add_(5)
    with pytest.raises(saferepr.BadOperandError, match="index 6"):
        loss.backward()
    assert weights.sum().item() == 3


def test_cpu_tensors_and_malformed_calls_keep_torchs_own_errors():
    x = torch.ones(2).cuda()
    with pytest.raises(IndexError, match="out of bounds for dimension 0"):
        torch.ones(2)[torch.tensor([2])]
    with pytest.raises(IndexError, match="Dimension out of range"):
        x.gather(3, cuda([0]))


@pytest.mark.rig
def test_each_call_costs_one_synchronisation():
    import cudarig

    x, index = torch.ones(4, 4).cuda(), cuda([1, 2])
    for call in (lambda: x[index], lambda: x[index, index]):
        cudarig.reset_counts()
        call()
        assert cudarig.counts()["sync"] == 1


@pytest.mark.cuda
@pytest.mark.parametrize(
    "call",
    [
        lambda x, ids: torch.nn.functional.cross_entropy(x, ids),
        lambda x, ids: x.gather(0, ids),
        lambda x, ids: x.index_add_(0, ids, x),
        lambda x, ids: x[ids, ids[:2]],
    ],
)
def test_a_call_that_torch_refuses_for_its_shapes_gets_torchs_own_error(call):
    def error(index):
        with pytest.raises((RuntimeError, IndexError, ValueError)) as caught:
            call(x, torch.tensor([0, 1, index]).cuda())
        return caught.type, str(caught.value)

    x = torch.ones(2, 2).cuda()
    stock = error(1)
    saferepr.install("guard")
    assert error(9) == stock and x.tolist() == [[1, 1], [1, 1]]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("classes", "ignored", "words"),
    [
        (5, 0, ["has 5 classes", "allowed 0 to 4(?!,)"]),
        (1, -100, ["has 1 class\n", "allowed 0, or -100"]),
    ],
)
def test_the_allowed_values_read_plainly(classes, ignored, words):
    saferepr.install("guard")
    scores, labels = torch.ones(2, classes).cuda(), torch.tensor([0, 7]).cuda()
    with pytest.raises(saferepr.BadOperandError) as caught:
        torch.nn.functional.nll_loss(scores, labels, ignore_index=ignored)
    assert all(re.search(each, str(caught.value.diagnosis)) for each in words)
