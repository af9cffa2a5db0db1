"""A few numbers on one line."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch

from saferepr._base.extremes import Extremes

_FLOAT32_DIGITS = range(4, 10)
_LARGEST_PLAIN = 1e16  # Python writes an exponent from here on.


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def number_text(number: complex, dtype: torch.dtype) -> str:
    """`number` with just the digits that tell it from its neighbours in `dtype`."""
    if isinstance(number, complex):
        real, imaginary = (_rounded(x, dtype.itemsize // 2) for x in (number.real, number.imag))
        return repr(complex(real, imaginary)).strip("()")
    return repr(_rounded(number, dtype.itemsize) if isinstance(number, float) else number)


def _rounded(number: float, itemsize: int) -> float:
    if itemsize == 8 or not math.isfinite(number):
        return number
    # Digits before the point are never rounded, since zeros in their place would look exact.
    whole = len(str(int(abs(number)))) if abs(number) < _LARGEST_PLAIN else 0
    if itemsize < 4:
        return float(f"{number:.{max(whole, 5)}g}")
    candidates = (float(f"{number:.{max(whole, digits)}g}") for digits in _FLOAT32_DIGITS)
    return next((each for each in candidates if ctypes.c_float(each).value == number), number)


def list_text(leading: torch.Tensor, shape: Sequence[int]) -> str:
    """A tensor of `shape` as nested lists, given its first values in as many dimensions."""

    def text_of(values: Any, sizes: Sequence[int]) -> str:
        if not sizes:
            return number_text(values, leading.dtype)
        parts = [text_of(value, sizes[1:]) for value in values]
        return f"[{', '.join([*parts, '…'] if len(parts) < sizes[0] else parts)}]"

    return text_of(leading.tolist(), shape)


def non_finite_in(values: torch.Tensor) -> str | None:
    if not (values.is_floating_point() or values.is_complex()):
        return None
    found = Extremes.of(values)
    kinds = [name for name, count in (("NaN", found.nans), ("inf", found.infinities)) if count]
    return " and ".join(kinds) or None
