"""Values stay true with several threads, several devices, and very many tensors."""

import contextlib
import threading
import time

import pytest
import torch
from support.faults import cuda, kill, prepare_fault, surface

import saferepr

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("either_recorder")]


def test_what_another_thread_had_not_yet_filled_is_not_rescued():
    def produce():
        late = torch.empty(4, device="cuda")
        allocated.set()
        faulted.wait()
        with contextlib.suppress(RuntimeError):
            late.fill_(7)
        made.append(late)

    saferepr.install()
    made, allocated, faulted = [], threading.Event(), threading.Event()
    fault, old = prepare_fault(), cuda([1])
    (producer := threading.Thread(target=produce)).start()
    allocated.wait()
    own = cuda([3])
    fault()
    faulted.set(), producer.join(), surface()
    assert [*map(saferepr.source, (old, own, *made))] == ["rescued", "rescued", "unsure"]


def test_beside_another_thread_a_tensor_is_vouched_for_once_it_has_settled():
    saferepr.install()
    threading.Thread(target=lambda: time.sleep(60), daemon=True).start()
    kept = [[[[cuda([1])]]]]
    time.sleep(2)
    kill()
    assert saferepr.source(kept[0][0][0][0]) == "rescued"


def test_the_history_holds_the_step_of_a_model_with_10_000_modules():
    saferepr.install()
    weights = [torch.empty(1, device="cuda") for _ in range(20_000)]
    fault = prepare_fault()
    fault()
    gradients = [torch.empty(1, device="cuda") for _ in range(60_000)]
    surface()
    assert (saferepr.source(weights[7]), saferepr.source(gradients[7])) == ("rescued", "uncomputed")


@pytest.fixture
def two_devices(monkeypatch):
    monkeypatch.setenv("CUDARIG_DEVICES", "2")
    return lambda fate: monkeypatch.setenv("CUDARIG_OTHER_DEVICES", fate)


@pytest.mark.rig
def test_no_read_waits_for_a_device_that_waits_for_the_dead_one(two_devices):
    two_devices("2")
    saferepr.install()
    first, second = cuda([1]), torch.tensor([2], device="cuda:1")
    kill()
    assert saferepr.recover([first, second], strict=False) == [torch.tensor([1]), None]
    assert "busy" in saferepr.describe(second) and "busy" in repr(second)


@pytest.mark.rig
def test_a_step_that_only_one_device_ran_is_not_taken_for_finished(two_devices, programs):
    two_devices("1")
    script = programs.write("""
        model = nn.ParameterList(torch.zeros(2, device=f"cuda:{n}") for n in (1, 0))
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        for weight in model:
            weight.grad = torch.ones_like(weight)
        ids = torch.tensor([[0], [5]]).cuda()
        for step in range(2):
            model[1].data[ids[step]]
            optimizer.step()
        model[1].tolist()
    """)
    done = programs.saferepr("run", "--checkpoint", "crash.pt", script)
    assert "may be torn" in done.err, done.err
