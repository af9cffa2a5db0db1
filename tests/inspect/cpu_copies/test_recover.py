import dataclasses
import math
import threading

import pytest
import torch
import torch.nn.functional as F
from support.faults import cuda, hold_up_the_device, kill, surface
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import saferepr

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def watched():
    saferepr.install()


def bits(state):
    leaves = [leaf for leaf in tree_leaves(state) if torch.is_tensor(leaf)]
    return [leaf.flatten().view(torch.uint8).tolist() for leaf in leaves]


def test_the_model_and_the_optimizer_are_as_they_were_at_the_fault_bit_for_bit(tmp_path):
    model = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 3)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    ids, good, bad = cuda([1, 2]), cuda([0, 2]), cuda([0, 3])
    for labels in (good, good, good, bad):
        states = model.state_dict(), optimizer.state_dict()["state"]
        then = tree_map_only(torch.Tensor, lambda t: t.cpu().clone(), states)
        hold_up_the_device()
        optimizer.zero_grad()
        F.cross_entropy(model(ids), labels).backward()
        optimizer.step()
    surface()
    weights = saferepr.recover(model.state_dict())
    with pytest.warns(RuntimeWarning, match="`step` is as it was at the fault"):
        state = saferepr.recover(optimizer.state_dict())
    assert bits((weights, state["state"])) == bits(then)
    assert weights._metadata == model.state_dict()._metadata
    torch.save(weights, tmp_path / "rescued.pt")
    cpu_model = saferepr.recover(model)
    cpu_model.load_state_dict(torch.load(tmp_path / "rescued.pt"))
    assert all(p.grad is None and p.requires_grad for p in cpu_model.parameters())


@dataclasses.dataclass
class Holder:
    tensors: list
    lock: object


@pytest.mark.parametrize("dead", [False, True])
def test_structure_aliasing_and_dtypes_are_kept(dead):
    base = torch.arange(12).view(3, 4).cuda()
    views = [
        base,
        base.T,
        base[1, ::2],
        base,
        base.bfloat16(),
        (base * 1j).conj(),
        base > 3,
        base[:0],
    ]
    expected = [view.cpu().resolve_conj() for view in views]
    holder = Holder(views, threading.Lock())
    if dead:
        kill()
    copied = saferepr.recover(holder)
    assert copied.lock is holder.lock and copied.tensors[0] is copied.tensors[3]
    assert all(
        a.equal(b) and a.dtype == b.dtype for a, b in zip(copied.tensors, expected, strict=True)
    )
    copied.tensors[0][1, 0] = -1
    assert copied.tensors[1][0, 1] == copied.tensors[2][0] == -1
    assert saferepr.recover(base)[1, 0] == 4


def test_a_cpu_tensor_is_copied_too():
    original = torch.ones(2)
    saferepr.recover([original])[0].zero_()
    assert original.tolist() == [1, 1]
    assert saferepr.recover(torch.eye(2).to_sparse()).to_dense().equal(torch.eye(2))


def test_tensors_in_doubt_are_named_unless_it_is_not_strict():
    kept, written, index = cuda([1.0]), cuda([2.0]), cuda([5])
    hold_up_the_device()
    written.index_add_(0, index, kept)
    state = {"kept": kept, "written": written, "late": kept * 2}
    surface()
    with pytest.raises(saferepr.SafereprError) as caught:
        saferepr.recover(state)
    assert "unsure (the fault interrupted a write to it): obj['written']" in str(caught.value)
    assert "uncomputed (allocated after the fault): obj['late']" in str(caught.value)
    loose = saferepr.recover(state, strict=False)
    assert (loose["kept"].tolist(), loose["written"].shape, loose["late"]) == ([1], (1,), None)


def test_non_finite_weights_are_warned_of():
    model = nn.Linear(2, 2).cuda()
    model.bias.data[0] = math.nan
    kill()
    with pytest.warns(RuntimeWarning, match=r"non-finite .* obj\['bias'\]$") as caught:
        saferepr.recover(model.state_dict())
    assert caught[0].filename == __file__
