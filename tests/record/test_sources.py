import pytest
import torch
from support.faults import cuda, kill, prepare_fault, prepare_opaque_fault, surface

import saferepr

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("either_pace")]


@pytest.fixture(autouse=True)
def watched():
    saferepr.install()


def test_a_healthy_device_and_the_cpu_are_live():
    assert saferepr.source(cuda([1])) == saferepr.source(torch.ones(1)) == "live"


def test_source_takes_only_a_tensor():
    with pytest.raises(saferepr.SafereprError, match="takes a tensor, not list"):
        saferepr.source([1])


def test_what_was_made_before_the_fault_is_rescued_and_what_came_after_is_uncomputed():
    fault, before = prepare_fault(), cuda([1.0, 2.0]) * 2
    result = fault()
    after = before + 1
    surface()
    sources = [saferepr.source(t) for t in (before, before[1:], result, after, after[1:])]
    assert sources == ["rescued", "rescued", "uncomputed", "uncomputed", "uncomputed"]
    assert saferepr.source(torch.ones(1)) == "live"


def test_leftovers_in_a_reused_block_are_never_shown():
    fault, secret = prepare_fault(), cuda([777.0, 777.0])
    address, other = secret.data_ptr(), cuda([1.0, 1.0])
    fault()
    del secret
    reused = [other * 2 for _ in range(8)]
    surface()
    assert address in [tensor.data_ptr() for tensor in reused]
    assert "777" not in repr(reused) and set(map(saferepr.source, reused)) == {"uncomputed"}


def test_a_later_write_never_happened_and_the_line_says_so():
    fault, counter = prepare_fault(), cuda([5])
    fault()
    counter += 1
    surface()
    assert repr(counter).endswith("written in place, later writes never happened) = [5]")


def test_what_the_culprit_writes_is_unsure():
    target, index, values = torch.zeros(4).cuda(), cuda([0, 9]), cuda([1.0, 2.0])
    target.index_add_(0, index, values)
    surface()
    assert [saferepr.source(t) for t in (target, index, values)] == ["unsure", "rescued", "rescued"]


def test_a_pinned_tensor_is_unsure():
    pinned = torch.ones(2).pin_memory()
    kill()
    assert saferepr.source(pinned) == "unsure"


def test_in_an_unknown_fault_only_what_precedes_the_last_mark_is_rescued():
    fault, old = prepare_opaque_fault(), cuda([1, 0])
    old[old]
    doubtful = old * 2
    fault()
    surface()
    assert (saferepr.source(old), saferepr.source(doubtful)) == ("rescued", "unsure")


def test_in_render_mode_nothing_was_prepared_and_the_line_says_so():
    saferepr.install("render")
    tensor = cuda([1])
    kill()
    assert saferepr.source(tensor) == "lost"
    assert "not prepared for rescue" in repr(tensor)
