import math

import pytest
import torch
from support.faults import cuda, surface

import saferepr
from saferepr._base.state import session
from saferepr._inspect.diagnosis.diagnosis import culprit_of
from saferepr._inspect.display.children import children_of, children_of_module
from saferepr._inspect.evidence.bad_elements import Suspicion


def by_name(children):
    return {child.name: child.value for child in children}


def test_any_element_is_a_few_pages_away():
    node = by_name(children_of(torch.arange(3_000_000).view(3, -1)))["values"]
    for name in ("[2]", "[120000:130000]", "[123400:123500]"):
        page = by_name(node.expand())
        assert len(page) <= 100
        node = page[name]
    assert by_name(node.expand())["[123456]"] == 2_123_456


@pytest.mark.rig
def test_expanding_a_large_tensor_reads_it_whole_only_for_its_statistics(monkeypatch):
    from saferepr._inspect.evidence import sources

    tensor, sizes, read = torch.ones(4000, 4000).cuda(), [], sources._read_live
    monkeypatch.setattr(sources, "_read_live", lambda *a: sizes.append(len(a[2])) or read(*a))
    children = by_name(children_of(tensor))
    by_name(children["values"].expand())["[300:400]"].expand()
    assert sum(sizes) < tensor.nbytes / 20
    assert repr(children["statistics"].expand()[0].value) == "min 1.0, max 1.0, mean 1, std 0"


def test_statistics_are_the_same_in_blocks():
    values = torch.randn(3, 1_000_000, generator=torch.manual_seed(0)) + torch.arange(3)[:, None]
    std, mean = torch.std_mean(values[:, 2:].double(), correction=0)
    values[:, 0], values[:, 1] = math.nan, math.inf
    text = repr(by_name(children_of(values.T))["statistics"].expand()[0].value)
    assert text.endswith(f"mean {mean:.6g}, std {std:.6g}, NaNs 3, infinities 3")


@pytest.mark.cuda
def test_the_bad_elements_come_first_in_every_view_that_holds_them():
    saferepr.install()
    host = torch.zeros(8, 6, dtype=torch.long)
    host[5, 2], host[7, 1] = 10, -3
    labels, twin, table = host.cuda(), host.cuda(), cuda([[1.0]] * 10)
    with pytest.raises(RuntimeError):
        table.index_select(0, labels.view(-1))
        raise surface()
    session.part(Suspicion).breach = culprit_of(saferepr.diagnose()).breach

    def bad(tensor):
        return [(c.expression, c.value) for c in children_of(tensor)[:2] if "breaks" in c.name]

    assert bad(labels) == [("{}[5, 2]", 10), ("{}[7, 1]", -3)]
    assert bad(labels.T[1:]) == [("{}[1, 5]", 10), ("{}[0, 7]", -3)]
    assert bad(labels[:, 2]) == [("{}[5]", 10)]
    assert bad(labels[:, 3:]) == bad(twin) == []


def test_a_modules_members_come_first_with_expressions_that_reach_them():
    model = torch.nn.Sequential(
        torch.nn.BatchNorm1d(2), torch.nn.ModuleDict({"a b": torch.nn.ReLU()})
    )
    assert list(by_name(children_of_module(model[0])))[:3] == ["weight", "bias", "running_mean"]
    for parent in (model, model[0], model[1]):
        for child in children_of_module(parent):
            assert eval(child.expression.replace("{}", "parent")) is child.value
