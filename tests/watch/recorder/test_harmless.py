"""With `watch` on, a healthy program cannot tell."""

import contextlib
import gc
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import ON_RIG, forking
from support.faults import cuda
from torch import nn
from torch.utils.checkpoint import checkpoint

import saferepr
from saferepr._watch.device.marks import LANES

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("either_recorder", "either_pace")]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 5)

    def forward(self, ids):
        hidden = F.dropout(self.embed(ids), 0.1, self.training)
        return self.head(hidden[torch.arange(len(ids), device=ids.device).flip(0)])


def loss_of(net, ids):
    return F.cross_entropy(net(ids), ids % 5)


def train(net, ids, loss_of=loss_of):
    optimizer = torch.optim.Adam(net.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(net, ids).backward()
        optimizer.step()
    return [*net.parameters()]


def under_autocast(net, ids):
    return train(net, ids, torch.autocast("cuda", torch.bfloat16)(loss_of))


def under_inference_mode(net, ids):
    with torch.inference_mode():
        return [torch.multinomial(net(ids).softmax(-1), 2)]


def under_torch_func(net, ids):
    def loss(parameters, ids):
        return loss_of(lambda x: torch.func.functional_call(net.eval(), parameters, x), ids)

    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))
    return [*per_sample(dict(net.named_parameters()), ids.view(2, -1)).values()]


def checkpointed(net, ids):
    return train(net, ids, lambda *args: checkpoint(loss_of, *args, use_reentrant=False))


def in_threads(net, ids):
    def work(n):
        start.wait()
        results[n] = sum(loss_of(net, ids + n).detach() for _ in range(30))

    results, start = {}, threading.Barrier(3)
    threads = [threading.Thread(target=work, args=[n]) for n in range(3)]
    net.eval()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.reset_peak_memory_stats()  # The peak depends on how the threads took turns.
    return [results[n] for n in range(3)]


def compiled(net, ids):
    return train(net, ids, torch.compile(loss_of, backend="aot_eager", fullgraph=True))


def observe(work, mode):
    if mode:
        saferepr.install(mode)
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    net, ids = Net().cuda(), torch.randint(0, 15, (6,)).cuda()
    if ON_RIG:
        import cudarig

        cudarig.reset_counts()
    results = work(net, ids)
    counts = {key: cudarig.counts()[key] for key in ("launch", "h2d", "d2d")} if ON_RIG else None
    waits = [name for name in cudarig.calls() if "Synchronize" in name] if ON_RIG else None
    return {
        "results": [result.tolist() for result in results],
        "random": (torch.rand(2).tolist(), torch.rand(2, device="cuda").tolist()),
        "memory": (torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved()),
        "counts": counts,
        "waits": waits and {name: cudarig.calls()[name] for name in waits},
    }


@pytest.mark.parametrize(
    "work",
    [
        train,
        under_autocast,
        under_inference_mode,
        under_torch_func,
        checkpointed,
        in_threads,
        compiled,
    ],
)
def test_results_random_stream_synchronisations_and_memory_are_the_same(work):
    stock, watched = (forking.call(lambda m=mode: observe(work, m)) for mode in (None, "watch"))
    assert watched == stock


def test_compiled_code_has_the_same_graphs_and_breaks():
    def graphs(mode):
        def with_a_break(net, ids):
            hidden = net(ids)
            torch._dynamo.graph_break()
            return hidden[ids % 6].gather(1, ids[:, None] % 5)

        if mode:
            saferepr.install(mode)
        seen = []

        def backend(graph, inputs):
            seen.append(
                [str(node.target) for node in graph.graph.nodes if node.op == "call_method"]
            )
            return graph

        torch.compile(with_a_break, backend=backend)(Net().cuda(), cuda([1, 2, 3, 4, 5, 6]))
        return seen, sum(torch._dynamo.utils.counters["graph_break"].values())

    stock = forking.call(lambda: graphs(None))
    assert len(stock[0]) == 2
    assert forking.call(lambda: graphs("watch")) == forking.call(lambda: graphs("guard")) == stock


def test_nothing_is_kept_alive():
    saferepr.install()
    gc.disable()

    def step():
        net, ids, large = Net().cuda(), cuda([1, 2]), torch.ones(1 << 20).cuda()
        loss_of(net, ids).backward()
        held = torch.cuda.memory_allocated()
        del large
        assert torch.cuda.memory_allocated() == held - (4 << 20)
        return weakref.ref(net)

    step()
    before = torch.cuda.memory_allocated()
    assert step()() is None and torch.cuda.memory_allocated() == before


def test_no_torch_function_of_the_users_runs():
    touched = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            touched.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    saferepr.install()
    x, index = cuda([1.0]), cuda([0])
    bystander = x.as_subclass(Logged)
    x[index]
    assert touched == [] and type(bystander) is Logged


def test_the_collector_is_off_while_backward_looks_at_the_other_threads():
    """A collection in there can deadlock CPython before 3.11.12."""
    states = set()
    sys.addaudithook(lambda event, _: event == "sys._current_frames" and states.add(gc.isenabled()))
    saferepr.install()
    loss_of(Net().cuda(), cuda([1, 2])).backward()
    assert states and gc.isenabled()
    assert states == {False} or not (3, 11) <= sys.version_info < (3, 11, 12)


@pytest.mark.parametrize("either_pace", ["marks late"], indirect=True)
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers_are_unaffected(programs, method):
    script = programs.write(f"""
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, n):
                return torch.arange(8)[torch.tensor([n, n + 1])]

        if __name__ == "__main__":
            table = torch.arange(8).cuda() * 2
            table[table[:2]]
            loader = torch.utils.data.DataLoader(
                Rows(), 2, num_workers=1, multiprocessing_context="{method}")
            print([table[batch.cuda()].sum().item() for batch in loader])
    """)
    done = programs.python("-m", "saferepr", "run", script)
    assert (done.status, done.out) == (0, "[8, 24]\n") and "saferepr" not in done.err


def test_uninstall_is_safe_while_other_threads_run():
    table, index, stop, sums = cuda([1, 2, 3]), cuda([0, 2]), threading.Event(), set()

    def work():
        while not stop.is_set():
            try:
                sums.add(table[index].sum().item())
            except Exception as error:
                sums.add(error)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for mode in ["watch", "guard", "render"] * 15:
        saferepr.install(mode)
        table[index]
        saferepr.uninstall()
    stop.set()
    for thread in threads:
        thread.join()
    assert sums == {4}


@pytest.mark.parametrize("either_pace", ["marks late"], indirect=True)
@pytest.mark.parametrize("calls", [5_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_host_memory_is_flat_over_many_watched_calls(calls):
    saferepr.install()
    table, index = torch.ones(4, 2).cuda(), cuda([1, 2])

    def blocks_after(calls):
        for _ in range(calls):
            table.index_select(0, index)
        torch.cuda.synchronize()
        table.index_select(0, index)
        gc.collect()
        return sys.getallocatedblocks(), int(open("/proc/self/statm").read().split()[1]) * 4096

    (blocks, resident), (later_blocks, later_resident) = (
        blocks_after(calls // 5),
        blocks_after(calls),
    )
    assert later_blocks - blocks < 500 and later_resident - resident < 8 << 20


def test_large_cpu_indices_and_long_texts_do_not_pile_up():
    def resident():
        return int(open("/proc/self/statm").read().split()[1]) * 4096

    saferepr.install()
    x, order = torch.zeros(5_000_000, dtype=torch.uint8, device="cuda"), torch.arange(5_000_000)
    x[order]
    before = resident()
    for step in range(12):
        text = str(step % 10) * (30 << 20)
        x[order]
        del text
        assert resident() - before < 150 << 20
    order[77] = -(10**7)
    with contextlib.suppress(RuntimeError):
        x[order]
    order.zero_()
    assert saferepr.diagnose().to_dict()["position"] == [77]


def test_more_pairs_of_stream_and_thread_than_there_are_lanes():
    def work():
        for stream in streams:
            with torch.cuda.stream(stream):
                table[index]
        all_alive.wait()  # Otherwise a thread would get the number of one that has ended.

    saferepr.install()
    table, index = cuda([1, 2]), cuda([0])
    streams = [torch.cuda.Stream() for _ in range(32)]
    all_alive = threading.Barrier(LANES // len(set(streams)) + 8)
    threads = [threading.Thread(target=work) for _ in range(all_alive.parties)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]), contextlib.suppress(RuntimeError):
        table[index + 2]
    assert saferepr.diagnose().to_dict()["value"] == 2
    assert saferepr.recover(table).tolist() == [1, 2]
