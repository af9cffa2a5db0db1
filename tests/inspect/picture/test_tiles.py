import base64
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.faults import kill, prepare_fault, surface

import saferepr
from saferepr._inspect.picture.guilty import guilty_subject
from saferepr._inspect.picture.subject import Subject
from saferepr._inspect.picture.summary import summary_of
from saferepr._inspect.picture.tiles import Tiles

HIGHEST, BELOW, ABOVE, INFINITY, NAN, BAD = range(250, 256)


def window(shape, rows=0, columns=1, step=1, indices=None, channels=None, scaling="auto"):
    def extent(axis):
        return {"axis": axis, "start": 0, "stop": 1 if axis is None else shape[axis], "step": step}

    sides = {"rows": extent(rows), "columns": extent(columns)}
    return {
        **sides,
        "indices": indices or [0] * len(shape),
        "channels": channels,
        "scaling": scaling,
    }


def tile(subject, **options):
    found = Tiles(subject).at(window(subject.view.shape, **options))
    return [list(base64.b64decode(plane)) for plane in found["planes"]], found["texts"]


@given(st.data())
def test_any_plane_of_any_view_has_the_numbers_that_indexing_gives(data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=2, max_size=4))
    order = data.draw(st.permutations(range(len(shape))))
    tensor = torch.arange(2 * math.prod(shape)).view(*shape, 2)[..., 1].permute(order)
    rows, columns, *others = data.draw(st.permutations(range(len(shape))))
    indices = [data.draw(st.integers(0, size - 1)) for size in tensor.shape]
    _, texts = tile(Subject.of("x", tensor), rows=rows, columns=columns, indices=indices)
    plane = tensor.permute(*others, rows, columns)[tuple(indices[axis] for axis in others)]
    assert texts == [str(number) for number in plane.flatten().tolist()]


def test_the_summary_has_the_finite_range_and_counts_the_rest():
    tensor = torch.tensor([[-2.5, math.nan, 0], [math.inf, 7, -math.inf]])
    summary = summary_of(Subject.of("x", tensor))
    assert (summary["range"], summary["nans"], summary["infinities"]) == (["-2.5", "7.0"], 1, 2)
    assert summary["marked"] == [[0, 1], [1, 0], [1, 2]]


def test_one_nan_or_infinity_among_millions_stands_out_at_any_zoom():
    tensor = torch.zeros(2000, 2000)
    tensor[1999, 3], tensor[5, 1500] = math.nan, math.inf
    assert tile(Subject.of("x", tensor), step=1000) == ([[0, INFINITY, NAN, 0]], None)


def test_an_image_has_a_plane_for_each_colour():
    red = torch.zeros(3, 8, 8).index_fill(0, torch.tensor(0), 1)
    subject = Subject.of("red", red)
    assert summary_of(subject)["channels"] == 0
    planes, texts = tile(subject, rows=1, columns=2, channels=0)
    assert [set(plane) for plane in planes] == [{HIGHEST}, {0}, {0}] and texts[0] == "1.0, 0.0, 0.0"


def drawn(tensor, **options):
    """The cells of the first colour, and the legend."""
    found = Tiles(Subject.of("x", tensor)).at(window(tensor.shape, **options))
    return torch.tensor(list(base64.b64decode(found["planes"][0]))), found["scale"]


def test_causal_attention_and_its_masked_scores_use_the_whole_ramp():
    scores = torch.randn(512, 512, generator=torch.manual_seed(0))
    hidden = torch.ones(512, 512).triu(1).bool()
    for masked in (scores.masked_fill(hidden, -1e9), scores - 1e4 * hidden):
        cells, scale = drawn(masked)
        assert scale["below"]["count"] == hidden.sum() and scale["above"] is None
        assert torch.equal(cells == BELOW, hidden.flatten())
        assert cells[cells != BELOW].float().std() > 20
    cells, scale = drawn(masked.softmax(1))
    assert cells[~hidden.flatten()].median() > 25
    assert scale["above"] == {"count": (cells == ABOVE).sum(), "farthest": "1.0"}
    cells, scale = drawn(masked.softmax(1), scaling="log")
    assert scale["range"] == ["0.0", "1.0"] and cells[~hidden.flatten()].median() > 60


def test_ignored_labels_are_clipped_unless_the_full_range_is_asked_for():
    for classes in (2, 10):
        labels = torch.cat([torch.arange(classes), torch.full([90], -100)])[None]
        cells, scale = drawn(labels)
        assert (cells[0], cells[classes - 1], cells[-1]) == (0, HIGHEST, BELOW)
        assert scale["below"] == {"count": 90, "farthest": "-100"}
    assert drawn(labels, scaling="full")[1]["range"] == ["-100", "9"]


def test_an_image_is_bright_whether_it_overshoots_or_is_faint():
    ramp = torch.linspace(0, 1, 64).view(8, 8).expand(3, 8, 8)
    for top, white in [(1.05, "1.0"), (250, "255.0"), (3, "3.0"), (0.01, "0.01")]:
        cells, scale = drawn(ramp * top, rows=1, columns=2, channels=0)
        assert scale["range"] == ["0.0", white] and 240 < cells.max() <= HIGHEST
        assert bool(scale["above"]) == (top == 1.05)


def test_the_scale_is_that_of_the_whole_plane_in_view():
    tiles = Tiles(Subject.of("x", torch.tensor([[[0, 1, 2]], [[0, 500, 1000]]])))
    for index, top in [(0, "2"), (1, "1000")]:
        corner = window([2, 1, 1], rows=1, columns=2, indices=[index, 0, 0])
        assert tiles.at(corner)["scale"]["range"] == ["0", top]


@given(st.lists(st.floats(), min_size=1, max_size=12), st.sampled_from(["auto", "full", "log"]))
def test_the_legend_accounts_for_every_finite_value(numbers, scaling):
    cells, scale = drawn(torch.tensor([numbers], dtype=torch.double), scaling=scaling)
    clipped = [(scale[side] or {"count": 0})["count"] for side in ("below", "above")]
    assert clipped == [(cells == BELOW).sum(), (cells == ABOVE).sum()]
    assert sum(scale["histogram"]) + sum(clipped) == sum(map(math.isfinite, numbers))


def test_a_scalar_is_one_cell():
    assert tile(Subject.of("x", torch.tensor(2.5)), rows=None, columns=None)[1] == ["2.5"]


def test_what_cannot_be_drawn_is_refused_with_the_reason():
    with pytest.raises(saferepr.SafereprError, match="no grid of values"):
        Subject.of("x", torch.empty(0, 3))
    with pytest.raises(saferepr.SafereprError, match=r"whose shape is \[2, 2, 2\]"):
        tile(Subject.of("x", torch.ones(2, 2, 2)), indices=[0, 0, 2])
    with pytest.raises(saferepr.SafereprError, match="a picture has from 1 to"):
        tile(Subject.of("x", torch.ones(1).expand(2000, 2000)))


@pytest.mark.cuda
def test_the_guilty_tensor_has_its_bad_element_marked():
    saferepr.install()
    prepare_fault()()
    subject = guilty_subject(saferepr.diagnose(surface()))
    [levels], texts = tile(subject, rows=None, columns=0)
    assert (levels, texts, summary_of(subject)["marked"]) == ([0, BAD], ["1", "9"], [[1]])


@pytest.mark.rig
def test_a_dead_tensor_is_drawn_without_a_launch():
    import cudarig

    saferepr.install()
    tensor = torch.arange(6).view(2, 3).cuda()
    kill()
    cudarig.reset_counts()
    subject = Subject.of("x", tensor)
    assert (subject.source, tile(subject)[1]) == ("rescued", [*"012345"])
    assert cudarig.counts()["launch"] == cudarig.counts()["d2h"] == 0
