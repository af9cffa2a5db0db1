from math import inf, nan

import torch

from saferepr._base.extremes import Extremes


def test_the_range_is_of_the_finite_values_of_all_blocks():
    found = Extremes()
    blocks = [[nan, 2, -inf], [], [inf, inf], [-1, 0]]
    assert [found.add(torch.tensor(each)).tolist() for each in blocks] == [[2], [], [], [-1, 0]]
    assert found == Extremes(-1, 2, nans=1, plus_infinities=2, minus_infinities=1)


def test_every_kind_of_dtype_is_scanned_and_integers_stay_exact():
    for dtype in (torch.bool, torch.uint8, torch.half, torch.float8_e5m2, torch.complex64):
        assert Extremes.of(torch.tensor([0, 1]).to(dtype)) == Extremes(0, 1)
    assert Extremes.of(torch.tensor([2**62 + 1])).highest == 2**62 + 1
