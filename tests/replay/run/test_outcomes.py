import math

import pytest
from support.programs import marked, place

pytestmark = pytest.mark.cuda


def test_the_cpus_error_gains_the_value_and_the_bound(programs):
    programs.run(programs.write("nn.Embedding(4, 2).cuda()(torch.tensor([9]).cuda()).tolist()"))
    error = programs.replay()["error"]
    assert error["type"] == "IndexError"
    assert error["message"] == (
        "index out of range in self (index 9 is out of range for embedding, which has 4 rows)"
    )


ATTENTION = """
def attend(scores, mask, noise):
    masked = scores.masked_fill(mask, float("-inf"))
    weights = masked.softmax(-1)  # SOFTMAX
    noisy = weights + noise.log() * 0  # LOG
    return torch.multinomial(noisy, 1).item()

attend(torch.ones(2).cuda(), torch.tensor({mask}).cuda(), torch.tensor({noise}).cuda())
"""


@pytest.mark.parametrize(
    ("mask", "noise", "origin"),
    [
        ([True, False], [1.0, -1.0], "LOG"),
        ([True, True], [1.0, 1.0], "SOFTMAX"),
        ([True, False], [1.0, math.nan], None),
    ],
)
def test_the_origin_of_a_nan_is_never_the_mask(programs, mask, noise, origin):
    script = programs.write(ATTENTION.format(mask=mask, noise=noise).replace("nan]", "torch.nan]"))
    programs.run(script)
    found = programs.replay()["nan_origin"]
    if origin:
        assert place(found["location"]) == marked(script, origin) and found["input"] is None
    else:
        assert found == {"location": None, "through": None, "input": "noise"}


def test_half_precision_stays_half_so_its_overflow_is_found(programs):
    script = programs.write("""
        def sample(x):
            logits = x * 1000  # ORIGIN
            return torch.multinomial(logits.softmax(-1), 1).item()
        sample(torch.tensor([1.0, 99.0]).cuda().half())
    """)
    programs.run(script)
    assert place(programs.replay()["nan_origin"]["location"]) == marked(script, "ORIGIN")


def test_a_kernel_that_the_cpu_lacks_is_named(programs):
    script = programs.write("""
        def step(x):
            spectrum = torch.fft.fft(x) if x.is_cpu else x
            saferepr.save("run.fault")
        step(torch.ones(4).cuda().half())
    """)
    programs.run(script)
    replay = programs.replay()
    assert replay["outcome"] == "unsupported" and "the CPU lacks a kernel" in replay["notes"][0]


def test_another_value_is_not_the_fault(programs):
    script = programs.write("""
        def look(x, ids):
            return x[ids + (1 if x.is_cpu else 0)].item()
        look(torch.ones(2).cuda(), torch.tensor([5]).cuda())
    """)
    programs.run(script)
    replay = programs.replay()
    assert (replay["outcome"], replay["start"]) == ("reproduced", "operator")
    assert any("raised IndexError: index 6" in note for note in replay["notes"])


def test_edited_source_is_said_to_differ(programs):
    library = programs.write("def shift(ids):\n    return ids + 5\n", "library.py")
    script = programs.write("""
        import library
        def look(x, ids):
            return x[library.shift(ids)].item()
        look(torch.ones(2).cuda(), torch.tensor([0]).cuda())
    """)
    programs.run(script, PYTHONDONTWRITEBYTECODE="1")
    library.write_text("def shift(ids):\n    return ids\n")
    found = programs.replay()
    assert (found["edited"], found["notes"]) == ([str(library)], ["the edit fixes this input"])


OPAQUE_COMPILER = """
        def opaque(graph, inputs):
            def run(*args):  # it goes around the wrappers, as a generated kernel does
                index = next(a for a in args if a.dtype == torch.long)
                table = next(a for a in args if a is not index)
                return [torch.library.get_kernel("aten::index_select", "CUDA").call_boxed(
                    torch.DispatchKeySet(torch.DispatchKey.CUDA), table, 0, index)]
            return run
"""


def test_in_compiled_code_the_eager_replay_finds_the_culprit(programs):
    script = programs.write(
        OPAQUE_COMPILER
        + """
        @torch.compile(backend=opaque)
        def look(table, ids):
            return table.index_select(0, ids)  # CULPRIT

        def step(table, ids):
            table[ids * 0]  # Its marks vouch for the inputs.
            return look(table, ids).tolist()

        step(torch.ones(4).cuda(), torch.tensor([9]).cuda())
    """
    )
    assert programs.diagnose(script)["kind"] == "unknown"
    replay = programs.replay()
    assert replay["outcome"] == "reproduced", replay
    assert place(replay["error"]["stack"][-1]) == marked(script)


WILD = """
        storage = torch._C._construct_storage_from_data_pointer(4096, torch.device("cuda", 0), 64)
        wild = [torch.ones(4).cuda().fill_(2).new_empty(0).set_(storage)] * 40
        def custom_kernel(x):
            if x.is_cuda:
                torch.cuda._sleep(10**9), wild[0].fill_(1)
        look = torch.compile(lambda table, ids: table.index_select(0, ids), backend=opaque)
        table, good, bad = torch.ones(4).cuda(), torch.tensor([0]).cuda(), torch.tensor([9]).cuda()
        look(table, good), table[good]
        def step(table, good, bad):
            {}
            torch.cuda.synchronize()
        step(table, good, bad)
"""
NOT_THE_FAULT = {
    "a watched call behind it": ("custom_kernel(table); table[bad]", "did not stop at this call"),
    "compiled code behind a watched call": (
        "custom_kernel(table)\n            table[good]\n            look(table, bad)",
        "did not stop at this call",
    ),
    "leftovers": (
        "[bad + 0 for _ in range(9)]; custom_kernel(table); good = good * 1\n"
        "            look(table, good).tolist()",
        "comes from unsure inputs",
    ),
}


@pytest.mark.parametrize("what", NOT_THE_FAULT)
def test_a_rule_that_is_broken_elsewhere_is_not_an_unknown_fault(programs, what):
    lines, note = NOT_THE_FAULT[what]
    script = programs.write(OPAQUE_COMPILER + WILD.format(lines))
    assert programs.diagnose(script)["kind"] == "unknown"
    replay = programs.replay()
    assert replay["outcome"] != "reproduced" and note in str(replay["notes"]), replay


def test_a_watched_call_in_a_graph_is_placed_at_the_call_of_the_compiled_function(programs):
    script = programs.write("""
        @torch.compile(backend="eager")
        def look(table, ids):
            return table[ids] + 1

        look(torch.ones(4).cuda(), torch.tensor([9]).cuda()).item()  # CULPRIT
    """)
    report = programs.run(script).err
    assert "it ran inside compiled code" in report and "GraphModule" not in report
    assert "ids[0] (in look) = 9" in report
    assert place(programs.diagnosis()["user"]) == marked(script)


BUDGET = """
saferepr.install(budget=400_000)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(1000, 1000), nn.Linear(1000, 3)
    def forward(self, x, labels):
        return F.cross_entropy(self.head(self.body(x)), {labels})
net = Net().cuda()
net(torch.ones(1, 1000).cuda(), torch.tensor([3]).cuda()).item()
"""


def test_a_model_ten_times_the_budget_replays_on_stand_ins_and_says_so(programs):
    programs.run(programs.write(BUDGET.format(labels="labels")))
    assert programs.fault_file.stat().st_size < 400_000
    replay = programs.replay()
    assert (replay["outcome"], replay["stand_ins"]) == ("reproduced", ["net.body.weight"])
    assert "exceeded the budget of 391 KiB" in replay["notes"][0]


def test_an_error_that_a_stand_in_may_have_caused_starts_further_in(programs):
    programs.run(programs.write(BUDGET.format(labels="labels + (self.body(x)[:, 0] * 0).long()")))
    replay = programs.replay()
    assert (replay["outcome"], replay["start"]) == ("reproduced", "operator")
    assert any("values that come from a stand-in" in note for note in replay["notes"])


def test_what_cannot_be_pickled_gets_a_placeholder_that_is_named(programs):
    script = programs.write("""
        def look(log, x, ids):
            log.write("looking")
            return x[ids].item()
        look(open("log.txt", "w"), torch.ones(2).cuda(), torch.tensor([5]).cuda())
    """)
    programs.run(script)
    replay = programs.replay()
    assert (replay["outcome"], replay["start"]) == ("reproduced", "frame")
    assert replay["notes"] == ["placeholders were used for: a _io.TextIOWrapper"]
