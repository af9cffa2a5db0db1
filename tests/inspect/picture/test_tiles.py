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
from saferepr._inspect.picture.summary import Summary
from saferepr._inspect.picture.tiles import tile_of

HIGHEST, INFINITY, NAN, BAD = 252, 253, 254, 255


def window(shape, rows=0, columns=1, step=1, indices=None, channels=None):
    def extent(axis):
        return {"axis": axis, "start": 0, "stop": 1 if axis is None else shape[axis], "step": step}

    sides = {"rows": extent(rows), "columns": extent(columns)}
    return {**sides, "indices": indices or [0] * len(shape), "channels": channels}


def tile(subject, **options):
    found = tile_of(subject, Summary(subject), window(subject.view.shape, **options))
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
    summary = Summary(Subject.of("x", tensor)).to_dict()
    assert (summary["range"], summary["nans"], summary["infinities"]) == (["-2.5", "7.0"], 1, 2)
    assert summary["marked"] == [[0, 1], [1, 0], [1, 2]] and sum(summary["histogram"]) == 3


def test_one_nan_or_infinity_among_millions_stands_out_at_any_zoom():
    tensor = torch.zeros(2000, 2000)
    tensor[1999, 3], tensor[5, 1500] = math.nan, math.inf
    assert tile(Subject.of("x", tensor), step=1000) == ([[0, INFINITY, NAN, 0]], None)


def test_an_image_has_a_plane_for_each_colour():
    red = torch.zeros(3, 8, 8).index_fill(0, torch.tensor(0), 1)
    subject = Subject.of("red", red)
    assert Summary(subject).to_dict()["channels"] == 0
    planes, texts = tile(subject, rows=1, columns=2, channels=0)
    assert [set(plane) for plane in planes] == [{HIGHEST}, {0}, {0}] and texts[0] == "1.0, 0.0, 0.0"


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
    assert (levels, texts, Summary(subject).to_dict()["marked"]) == ([0, BAD], ["1", "9"], [[1]])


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
