import json

import pytest
from support.programs import marked, place

pytestmark = [pytest.mark.cuda, pytest.mark.needs("triton")]

START = "import quick\ngpu = lambda *values: torch.tensor(values).cuda()\n"
NET = f"""{START}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 8), nn.Linear(8, 10)

    def forward(self, ids, labels):
        words = self.embed(ids + 1)  # INDEX
        return F.cross_entropy(self.head(words.relu()), labels)  # LABEL

import sys
kind, options = sys.argv[1], eval(sys.argv[2])
net = Net().cuda()
compiled, weights = torch.compile(net, **options), net.head.weight.tolist()
bad = gpu(1, 1419 * (kind == "INDEX"), 3), gpu(0, 12 * (kind == "LABEL"), 2)
batches = [bad if step == 3 else (gpu(1, 2, 3), gpu(0, 1, 2)) for step in range(6)]
try:
    for step, batch in enumerate(batches):
        loss, loss_step = compiled(*batch), step
        loss.backward()
        net.zero_grad()
    loss.item()
finally:
    print(saferepr.recover(net).head.weight.tolist() == weights, loss_step, saferepr.source(loss))
"""


@pytest.mark.parametrize(
    ("kind", "options", "value", "headline"),
    [
        ("INDEX", "{}", 1420, "index 1420 is out of range for embedding, which has 1000 rows"),
        ("INDEX", "dict(mode='reduce-overhead')", 1420, "index 1420"),
        ("LABEL", "dict(dynamic=True)", 12, "target 12 is out of range for cross_entropy, which"),
    ],
)
def test_a_bad_index_or_label_has_its_line_and_value(programs, kind, options, value, headline):
    script = programs.write(NET)
    done = programs.run(script, kind, options)
    found = programs.diagnosis()
    assert (found["kind"], found["value"]) == ("bad-operand", value), done.err
    assert place(found["user"]) == marked(script, kind) and f"saferepr: {headline}" in done.err
    assert (found["counters"], found["kernel"]) == ({"step": 3}, "forward")
    assert found["variable"] == ({"name": "labels", "position": [1]} if kind == "LABEL" else None)
    has_weights, loss_step, source = done.out.split()
    assert has_weights == "True"
    # If the error surfaces within the bad step's call, `loss` is still the step before's.
    assert source in (["rescued"] if loss_step == "2" else ["uncomputed", "unsure"])
    replay = programs.replay()
    assert (replay["outcome"], replay["start"]) == ("reproduced", "frame"), replay


def test_an_input_that_the_graph_overwrote_gives_the_value_that_the_device_saw(programs):
    script = programs.write(f"""{START}
@torch.compile
def tally(table, counts, at):
    counts.index_put_((at,), torch.full_like(at, 7), accumulate=True)
    return table[counts]  # CULPRIT

table, counts, at = torch.ones(10, 8).cuda(), gpu(0, 0, 0), gpu(1)
[tally(table, counts, at) for _ in range(4)][-1].tolist()
""")
    found = programs.diagnose(script)
    assert (found["value"], place(found["user"])) == (14, marked(script))


@pytest.mark.parametrize(
    ("index", "reason"),
    [
        ("torch.randint(1000, (3,), device='cuda')", "it is random"),
        ("scale.mul_(50).long()", "the graph may have overwritten"),
    ],
)
def test_a_value_that_cannot_be_known_leaves_only_the_line(programs, index, reason):
    script = programs.write(f"""{START}
@torch.compile
def look(table, scale):
    return table[{index}]  # CULPRIT

look(torch.ones(10, 8).cuda(), gpu(1.0, 2.0)).tolist()
""")
    done, found = programs.run(script), programs.diagnosis()
    assert (found["kind"], found["value"], found["kernel"]) == ("kernel-fault", None, "look")
    assert place(found["user"]) == marked(script) and reason in done.err


def test_a_graph_from_the_cache_is_placed_in_this_program_and_not_in_an_earlier_one(programs):
    source = """
@torch.compile
def look(table, ids):
    return table[ids + {}]  # CULPRIT

look(torch.ones(5).cuda(), gpu(7)).tolist()
"""
    for name, lead in [("first.py", ""), ("first.py", "\n\n"), ("copy.py", "\n")]:
        script = programs.write(START + lead + source.format(3), name)
        assert place(programs.diagnose(script)["user"]) == marked(script)


def test_an_index_that_was_changed_before_backward_is_found_there(programs):
    script = programs.write(f"""{START}
@torch.compile
def look(table, ids):
    return table[ids].sum()  # CULPRIT

table, ids = torch.ones(10, 8).cuda().requires_grad_(), gpu(1, 2)
loss = look(table, ids)
ids.data[1] = 77
loss.backward()
table.grad.tolist()
""")
    found = programs.diagnose(script)
    assert (found["value"], found["kernel"]) == (77, "backward")
    assert place(found["user"]) == marked(script)


def test_a_healthy_program_keeps_its_results_breaks_recompilations_and_caches(programs):
    source = f"""{START}
import json, sys
if sys.argv[1] == "on":
    saferepr.install(checkpoint="crash.pt")
torch.manual_seed(0)
model = nn.Embedding(10, 4).cuda()
opt = torch.optim.SGD(model.parameters(), 0.1)

@torch.compile(mode="reduce-overhead")
def loss_of(ids):
    words = model(ids)
    torch._dynamo.graph_break()
    return words.square().sum()

step = torch.compile(opt.step)
for ids in [gpu(1, 2)] * 4 + [gpu(1, 2, 3)]:
    opt.zero_grad()
    loss_of(ids).backward()
    step()
counters = torch._dynamo.utils.counters
cache = [counters["inductor"][f"fxgraph_cache_{{event}}"] for event in ("miss", "hit")]
graphs = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
print(json.dumps([model.weight.tolist(), graphs, counters["inductor"]["cudagraph_skips"], cache]))
"""
    script = programs.write(source)
    (*stock, cold), (*watched, warm) = (programs.python(script, how).json for how in ("off", "on"))
    assert watched == stock and warm == [0, sum(cold)] and sum(cold) > 2


def test_watching_imports_neither_inductor_nor_triton(programs):
    source = """
        import json, sys
        saferepr.install()
        torch.ones(3).cuda()[torch.tensor([1]).cuda()]
        print(json.dumps([name in sys.modules for name in ("triton", "torch._inductor")]))
    """
    assert json.loads(programs.python(programs.write(source)).out) == [False, False]
