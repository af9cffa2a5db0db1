"""The likely cause of a bad index or label. Each hint needs a pattern in the values."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from saferepr._inspect.diagnosis.wording.case import Case

NAN_AS_INTEGER = (-(2**63), -(2**31))
_SENTINELS = (-1, -100, -200, 255, 65535)
_POSITION_WORDS = {"pos", "position", "positions", "positional", "wpe", "pe"}
_CLASS_WORDS = {"label", "labels", "class", "classes", "cls"}
_MANY = 8
_FAR = 50
_BY_CHANCE = 0.05


@dataclass(frozen=True)
class _Indices:
    case: Case
    size: int  # It is the size of what is indexed.
    ignored: int | None
    counted: torch.Tensor  # These are all the values but the ignored ones.
    bad: list[int]  # These are distinct, and in order.

    @property
    def value(self) -> int:
        return int(self.case.breach.value)

    @property
    def are_classes(self) -> bool:
        is_loss = self.case.operator in ("nll_loss", "multi_margin_loss")
        return is_loss or self.case.function == "one_hot"

    @property
    def are_tokens(self) -> bool:
        return self.case.operator in ("embedding", "embedding_bag")

    @property
    def uses_ignored(self) -> bool:
        return len(self.counted) < self.case.breach.values.numel()

    @property
    def cure(self) -> str:
        """What to do about a value that is not meant to count."""
        if self.ignored is None:
            return "mask or replace it before this call"
        if self.uses_ignored or self.case.is_in_library:
            return f"set it to {self.ignored}, which this loss ignores"
        return f"pass ignore_index={self.value} (it is {self.ignored}), or set it to {self.ignored}"


def _cast_from_nan(found: _Indices) -> str | None:
    if found.value not in NAN_AS_INTEGER:
        return None
    return "this is what NaN or infinity becomes when it is cast to an integer"


def _rounded(found: _Indices) -> str | None:
    """Above 256 (2048), bfloat16 (float16) skips integers: many exact values are no accident."""
    if not found.size <= found.value <= found.size * 1.01:
        return None
    distinct = found.counted.unique().double()
    for dtype, name, exact in ((torch.bfloat16, "bfloat16", 256), (torch.float16, "float16", 2048)):
        if (distinct > exact).sum() >= 16 and distinct.to(dtype).double().equal(distinct):
            return (
                f"every index is a {name} number, so they seem to have been rounded in half "
                "precision; keep them as integers"
            )
    return None


def _one_token(found: _Indices) -> str | None:
    if found.size != 1 or "generate" not in found.case.callers or found.are_classes:
        return None
    return "that dimension has size 1 here: with its cache, generate() passes only the newest token"


def _positions(found: _Indices) -> str | None:
    """Positions show in both a name that speaks of them, and values that count up."""
    words = found.case.operand_words | found.case.indexed_words
    if found.value != found.size or found.are_classes or not words & {*_POSITION_WORDS, "cache"}:
        return None
    values, position = found.case.breach.values, found.case.breach.position or []
    row = values[tuple(position[:-1])].flatten()
    before = row[: position[-1] if position else 0][-2:].tolist()
    is_counting = before == [found.size - 2, found.size - 1]
    if not (is_counting or (found.are_tokens and len(row) == 1 and len(found.bad) == 1)):
        return None
    # Positions need not start at 0, so the size does not say how long an input may be.
    hint = (
        f"these look like positions, up to {found.bad[-1]}, and the last that there is room for "
        f"is {found.size - 1}: shorten the input"
    )
    if "generate" in found.case.callers:
        hint += ", or generate fewer tokens"
    return f"{hint}, or make the cache larger" if "cache" in words else hint


def _two_classes(found: _Indices) -> str | None:
    """Ignoring the bad label here would end the error, and train on one class alone."""
    if found.case.operator != "nll_loss" or found.counted[found.counted != found.value].any():
        return None
    if (found.size, found.value) == (1, 1):
        return "one score cannot tell two classes apart: give the model two, or use a binary loss"
    if (found.size, found.value) == (2, 255):
        return "the labels are only 0 and 255: if 255 is the second class, set it to 1"
    return None


def _starting_at_one(found: _Indices) -> str | None:
    if not found.are_classes or found.bad != [found.size] or int(found.counted.min()) < 1:
        return None
    chance_of_no_zero = (1 - 1 / max(found.size, 1)) ** len(found.counted)
    has_every_class = len(found.counted.unique()) == found.size > 2
    if not (has_every_class or (found.size > 1 and chance_of_no_zero < _BY_CHANCE)):
        return None
    return f"no label here is 0 and the highest is {found.size}: if they start at 1, subtract 1"


def _sentinel(found: _Indices) -> str | None:
    value = found.value
    if found.bad != [value] or value not in _SENTINELS or value == found.size:
        return None
    marks = "an image's place" if value == -200 else "padding, or a value to ignore"
    hint = f"{value} usually marks {marks}: if it does here, {found.cure}"
    if value == -1 and found.are_classes and int(found.counted.max()) < found.size - 1:
        return f"{hint}. If 1 was subtracted, the labels already started at 0"
    return hint


def _far_too_large(found: _Indices) -> str | None:
    if len(found.bad) < _MANY // 2 or found.bad[len(found.bad) // 4] < _FAR * found.size:
        return None
    halves = [half for value in found.bad for half in divmod(value, 1 << 16)]
    if found.bad[0] >= 0 and max(halves) < found.size:
        return (
            "each bad id is two valid 16-bit ids side by side: their file seems to have been "
            "written as uint16, and read with a wider dtype"
        )
    return (
        f"the bad values are far too large, up to {found.bad[-1]}: was their file read with the "
        "wrong dtype, or are they raw ids that were never mapped?"
    )


def _another_dimension(found: _Indices) -> str | None:
    if len(found.bad) < 2 or found.bad[0] < 0 or found.are_tokens:
        return None
    shape, highest = found.case.indexed_shape, found.bad[-1]
    # A dimension that is far larger would fit any index.
    fitting = [axis for axis, size in enumerate(shape) if highest < size <= 2 * (highest + 1)]
    if len(fitting) != 1:
        return None
    return (
        f"every index would fit dimension {fitting[0]}, which has size {shape[fitting[0]]}: "
        "was that the dimension meant?"
    )


def _the_count_of_classes(found: _Indices) -> str | None:
    is_label = bool(found.case.operand_words & _CLASS_WORDS)
    if found.bad != [found.size] or found.are_classes or found.are_tokens or not is_label:
        return None
    return (
        f"{found.size} classes have the labels 0 to {found.size - 1}: if yours start at 1, "
        f"subtract 1, or make room for {found.size + 1} classes"
    )


def _one_among_many(found: _Indices) -> str | None:
    if found.case.breach.count > 1 or len(found.counted) < (2 if found.case.has_record else _MANY):
        return None
    noun = "label" if found.are_classes else "value"
    where = "that record" if found.case.has_record else "where that one came from"
    return f"one bad {noun} among good ones: look at {where} first"


def _the_bound_itself(found: _Indices) -> str | None:
    size = found.size
    if found.bad != [size] or found.case.breach.count < 2:
        return None
    if found.are_tokens:
        return (
            f"{size} is one past the last row, as when a token is added: if so, the table needs "
            f"{size + 1} rows; if it is only a placeholder, replace it before this call"
        )
    hint = f"every bad value is {size}, one past the last: if it is padding or a special token, "
    if found.are_classes and not found.uses_ignored:
        return f"{hint}{found.cure}; if it is a real class, there are {size + 1} classes"
    return hint + found.cure


def _too_few(found: _Indices) -> str | None:
    if len(found.bad) < 2 or found.bad[0] < found.size:
        return None
    highest = found.bad[-1]
    # One sentinel among them would make the count absurd.
    if highest in _SENTINELS:
        return None
    if found.are_classes:
        return (
            f"labels go up to {highest}: either there are at least {highest + 1} classes, not "
            f"{found.size}, or the labels need mapping to 0 to {found.size - 1}"
        )
    if found.are_tokens:
        return (
            f"ids go up to {highest}: either the table needs at least {highest + 1} rows, "
            "or the ids come from another vocabulary"
        )
    return None


_HINTS = (
    *(_cast_from_nan, _rounded, _one_token, _positions, _two_classes, _starting_at_one),
    *(_sentinel, _far_too_large, _another_dimension, _the_count_of_classes),
    *(_one_among_many, _the_bound_itself, _too_few),
)


def hint_for(case: Case) -> str | None:
    breach, allowed = case.breach, case.breach.allowed
    if not (breach.requirement.is_index and allowed and allowed.max is not None):
        return None
    values = breach.values.long()
    counted = values.flatten() if allowed.also is None else values[values != allowed.also]
    bad = values[breach.requirement.bad(values)].unique().tolist()
    found = _Indices(case, int(allowed.max) + 1, allowed.also, counted, bad)
    return next(filter(None, (hint(found) for hint in _HINTS)), None)
