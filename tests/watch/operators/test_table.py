"""The table against torch's CPU kernels and against what a GPU did."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT
from support.faults import cuda
from torch.utils._python_dispatch import TorchDispatchMode

import saferepr
from saferepr._watch.operators.requirements import first_breach
from saferepr._watch.operators.table import RULES, operators

ROWS = [
    line.split(" | ") for line in (ROOT / "tests/hardware/operators.txt").read_text().splitlines()
]
DEAD = [row[0] for row in ROWS if row[1].startswith("DEAD")] + [
    "F.nll_loss(x, t([0, 1, 2, 3, 9]), weight=x[0])",
    "x.index_put((t([7]),), t(1.0))",
    "x.index_fill_(0, t([7]), t(1.0))",
    "torch.gather(x, 0, t([[7]]), out=x.new_empty(0))",
    "torch.index_select(x, 0, t([7]), out=x.new_empty(0))",
    "x.scatter_(0, t([[7]]), x + 1)",
    "x.index_select(0, t([7]).int())",
    "x.bernoulli_(x * 0 + 1.5)",
    "F.max_unpool3d(x[None, None, :1, :1], t([[[[9]]]]), 2)",
    "x[t([1]), t([4])]",
]
# take_along_dim wraps its indices only in newer releases.
ALIVE = [
    row[0]
    for row in ROWS
    if row[1].startswith("returns") and row[2] == "cpu returns" and "along" not in row[0]
]


def evaluate(call):
    names = {"torch": torch, "F": F, "NAN": math.nan, "x": torch.rand(5, 4).cuda(), "t": cuda}
    eval(compile(call, "call.py", "eval"), names)
    torch.cuda.synchronize()


@pytest.mark.cuda
@pytest.mark.parametrize("call", DEAD)
def test_every_call_that_kills_a_gpu_is_guarded_and_diagnosed(call):
    saferepr.install("guard")
    with pytest.raises(saferepr.BadOperandError) as refused:
        evaluate(call)
    assert cuda([1, 2]).sum().item() == 3
    saferepr.install("watch")
    with pytest.raises(RuntimeError, match="CUDA error") as surfaced:
        evaluate(call)
    guarded, watched = (
        refused.value.diagnosis.to_dict(),
        saferepr.diagnose(surfaced.value).to_dict(),
    )
    assert (watched["kind"], watched["user"]["file"]) == ("bad-operand", "call.py")
    for key in ("operator", "operand", "position", "count", "value"):
        assert watched[key] == guarded[key]


@pytest.mark.cuda
@pytest.mark.parametrize("call", ALIVE)
def test_what_a_gpu_accepts_the_guard_lets_through(call):
    saferepr.install("guard")
    evaluate(call)
    assert saferepr.diagnose() is None


def test_every_rule_finds_its_operators_in_this_torch():
    assert {operator.rule for operator in operators().values()} == set(RULES)


class Verdicts(TorchDispatchMode):
    """What the table says of the calls that the CPU's kernels are given."""

    asked = broken = False

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        if operator := operators().get(overload):
            self.asked = True
            self.broken |= bool(
                first_breach(operator.requirements(operator.bind(args, kwargs or {})))
            )
        return overload(*args, **kwargs or {})


def agrees_with_the_cpu(call):
    with Verdicts() as table:
        try:
            call()
            refusal = None
        except (IndexError, RuntimeError) as error:
            refusal = error
    assert table.asked
    assert table.broken == (refusal is not None), refusal


ENTRIES = st.one_of(st.integers(0, 2), st.integers(-6, 6))
SIZES = st.tuples(st.integers(1, 4), st.integers(1, 4))


@st.composite
def indices(draw, dtypes=(torch.int64, torch.int32), size=None, entries=ENTRIES):
    """One-dimensional: plain, expanded or with gaps."""
    size = draw(st.integers(0, 4)) if size is None else size
    values = torch.tensor(draw(st.lists(entries, min_size=2 * size, max_size=2 * size)))
    values = values.to(draw(st.sampled_from(dtypes)))
    return draw(st.sampled_from([values[:size], values[::2], values[:1].expand(size)]))


LONG = indices(dtypes=[torch.int64])


def like(x, dim, index):
    shape = list(x.shape)
    shape[dim] = len(index)
    return torch.ones(shape)


def spread(x, dim, index):
    expanded = index.unsqueeze(1 - dim % 2).expand(like(x, dim, index).shape)
    # The CPU's shortcut for an expanded index does not check one of 32 bits.
    return expanded if index.dtype == torch.int64 else expanded.contiguous()


ANY_DTYPE = {
    "embedding": lambda x, d, i: F.embedding(i, x),
    "embedding_bag": lambda x, d, i: F.embedding_bag(i, x, torch.zeros(1, dtype=i.dtype)),
    "index_select": lambda x, d, i: x.index_select(d, i),
    "index": lambda x, d, i: x[:, i] if d else x[i],
    "index by list": lambda x, d, i: x[[0, *i.tolist()], :],
    "index by two": lambda x, d, i: x[i, i.flip(0)],
    "index after a mask": lambda x, d, i: x[None][torch.tensor([True]), :, i],
    "index_put": lambda x, d, i: x.index_put_((i,), torch.tensor(1.0), accumulate=bool(d)),
    "index_add": lambda x, d, i: x.index_add(d, i, like(x, d, i)),
    "index_reduce": lambda x, d, i: x.index_reduce(d, i, like(x, d, i), "amax"),
    "gather": lambda x, d, i: x.gather(d, spread(x, d, i)),
    "scatter": lambda x, d, i: x.scatter(d, spread(x, d, i), 1.0),
}
LONG_ONLY = {
    "index_copy": lambda x, d, i: x.index_copy(d, i, like(x, d, i)),
    "index_fill": lambda x, d, i: x.index_fill(d, i, 1.0),
    "take": lambda x, d, i: x.take(i),
    "put": lambda x, d, i: x.put_(i, torch.ones(len(i))),
    "scatter_add": lambda x, d, i: x.scatter_add(d, spread(x, d, i), like(x, d, i)),
    "scatter_reduce": lambda x, d, i: x.scatter_reduce(d, spread(x, d, i), like(x, d, i), "amin"),
    "multi_margin_loss": lambda x, d, i: F.multi_margin_loss(torch.ones(len(i), len(x)), i),
    "max_unpool2d": lambda x, d, i: F.max_unpool2d(torch.ones(1, 1, 1), i.sum().view(1, 1, 1), 2),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", [*ANY_DTYPE, *LONG_ONLY])
@given(shape=SIZES, dim=st.integers(-2, 1), data=st.data())
def test_an_index_rule_agrees_with_the_cpu(name, shape, dim, data):
    index = data.draw(LONG if name in LONG_ONLY else indices())
    call = (ANY_DTYPE | LONG_ONLY)[name]
    agrees_with_the_cpu(lambda: call(torch.ones(shape), dim, index))


@given(
    classes=st.integers(1, 4),
    target=indices([torch.int64], entries=st.one_of(ENTRIES, st.sampled_from([-100, 255]))),
    ignored=st.sampled_from([-100, -1, 1, 255]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    form=st.sampled_from(["batch", "image", "bytes"]),
)
def test_the_rule_of_nll_loss_agrees_with_the_cpu(classes, target, ignored, reduction, form):
    scores = torch.ones(len(target), classes)
    if form == "image" and len(target):
        scores, target = scores.T[None, :, None], target[None, None]
    elif form == "bytes" and reduction != "none":
        target = target.byte()
    agrees_with_the_cpu(lambda: F.nll_loss(scores, target, None, None, ignored, None, reduction))


NUMBERS = st.lists(
    st.sampled_from([0.0, -0.0, 0.5, 0.5, 1.0, 1.0001, -1e-6, 3.0, math.nan, math.inf, -math.inf]),
    min_size=2,
    max_size=2,
)
OF_NUMBERS = {
    "bce input": lambda p: F.binary_cross_entropy(p, torch.ones_like(p)),
    "bce target": lambda p: F.binary_cross_entropy(torch.ones_like(p) / 2, p),
    "multinomial": lambda p: torch.multinomial(p, 1),
    "multinomial rows": lambda p: torch.multinomial(torch.stack([torch.ones_like(p), p]), 3, True),
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda p: torch.empty(2).bernoulli_(p),
    "poisson": lambda p: torch.poisson(p.clamp(max=9)),
    "normal": lambda p: torch.normal(torch.zeros_like(p), p),
    "_assert_async": lambda p: torch._assert_async(p[0]),
}


@pytest.mark.parametrize("name", OF_NUMBERS)
@given(numbers=NUMBERS, dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
def test_a_rule_on_numbers_agrees_with_the_cpu(name, numbers, dtype):
    agrees_with_the_cpu(lambda: OF_NUMBERS[name](torch.tensor(numbers, dtype=dtype)))


@given(mask=st.lists(st.booleans(), min_size=3, max_size=3), source=st.integers(0, 7))
def test_the_rule_of_masked_scatter_agrees_with_the_cpu(mask, source):
    agrees_with_the_cpu(
        lambda: torch.ones(2, 3).masked_scatter(torch.tensor(mask), torch.ones(source))
    )


@given(repeats=indices(size=3), total=st.integers(0, 6))
def test_the_rule_of_repeat_interleave_agrees_with_the_cpu(repeats, total):
    agrees_with_the_cpu(lambda: torch.repeat_interleave(repeats, output_size=total))


@given(
    rows=st.lists(st.integers(0, 3), min_size=3, max_size=3),
    columns=st.lists(st.integers(-1, 3), min_size=2, max_size=2),
)
def test_the_rule_of_compressed_indices_agrees_with_the_cpu(rows, columns):
    rows, columns = torch.tensor(rows), torch.tensor(columns)
    agrees_with_the_cpu(
        lambda: torch._validate_compressed_sparse_indices(True, rows, columns, 2, 3, 2)
    )


@given(lengths=st.lists(st.integers(-1, 1), min_size=1, max_size=3))
def test_the_rule_of_segment_reduce_agrees_with_the_cpu(lengths):
    data, lengths = torch.ones(4), torch.tensor(lengths)
    agrees_with_the_cpu(lambda: torch.segment_reduce(data, "sum", lengths=lengths, unsafe=True))


@given(index=LONG)
def test_a_sparse_index_select_wraps_as_the_cpus_does(index):
    agrees_with_the_cpu(lambda: torch.eye(3).to_sparse().index_select(0, index))


@given(index=st.integers(-2, 17))
def test_the_rule_of_fractional_max_pool_agrees_with_the_cpu(index):
    backward, saved = torch.ops.aten.fractional_max_pool2d_backward, torch.tensor([[[index]]])
    x = torch.ones(1, 4, 4)
    agrees_with_the_cpu(lambda: backward(torch.ones(1, 1, 1), x, [2, 2], [1, 1], saved))


@pytest.mark.parametrize(("offsets", "bad"), [([2, 8], None), ([4, 2], 2), ([2, 9], 9)])
def test_the_offsets_of_grouped_mm_which_the_cpu_does_not_check(offsets, bad):
    operator = operators()[torch.ops.aten._grouped_mm.default]
    given = torch.ones(8, 4), torch.ones(2, 4, 4), torch.tensor(offsets, dtype=torch.int32)
    breach = first_breach(operator.requirements(operator.bind(given, {})))
    assert (breach and breach.value) == bad
