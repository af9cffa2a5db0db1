"""A diagnosis, and its report. Needs no torch."""

from __future__ import annotations

import copy
import html
import math
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from saferepr._contain import Failures
from saferepr._places import Location
from saferepr._state import session
from saferepr._text import printable

KEYS = (
    *("kind", "device", "operator", "stack", "user", "surfaced", "module", "operand"),
    *("value", "position", "count", "allowed", "after", "before", "hint"),
)

Row = tuple[str, str]


@dataclass(eq=False, repr=False)
class Diagnosis:
    """What went wrong, where, and on what evidence. `str()` is the report."""

    _headline: str
    _facts: dict[str, Any]
    _excerpt: list[str] = field(default_factory=list)
    _rows: list[Row] = field(default_factory=list)
    # The noted call, for a replay. It stays behind when a diagnosis is pickled.
    _culprit: Any = None

    def __post_init__(self) -> None:
        for part, error in list(session.part(Failures).by_part.items()):
            self._rows.append(("note", f"part of saferepr was off, since {part} failed: {error}"))

    def to_dict(self) -> dict[str, Any]:
        return {key: _plain(self._facts.get(key)) for key in KEYS}

    def __str__(self) -> str:
        return report_of(self)

    def __repr__(self) -> str:
        return f"<Diagnosis: {printable(self._headline)}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_culprit": None}


def headline_of(diagnosis: Diagnosis) -> str:
    return printable(diagnosis._headline)


def culprit_of(diagnosis: Diagnosis | None) -> Any:
    return diagnosis._culprit if diagnosis else None


def report_of(diagnosis: Diagnosis, *more: Row, prefix: str = "") -> str:
    blocks = [
        [f"saferepr: {prefix}{diagnosis._headline}"],
        [f"  {line}" for line in diagnosis._excerpt],
        row_lines([*diagnosis._rows, *more]),
    ]
    return printable("\n\n".join("\n".join(block) for block in blocks if block))


def row_lines(rows: list[Row]) -> list[str]:
    return [f"  {label:<9} {text}" for label, text in rows]


def json_number(number: float) -> float | str:
    """What JSON cannot hold exactly is a string."""
    exact = abs(number) <= 2**53 if isinstance(number, int) else math.isfinite(number)
    return number if exact else str(number)


def _plain(fact: Any) -> Any:
    if isinstance(fact, Location):
        return fact.to_dict()
    return [_plain(item) for item in fact] if isinstance(fact, list) else copy.copy(fact)


def quoted(location: Location, underline: bool = True) -> list[str]:
    """The source line, and under it the expression where Python knows that."""
    line = location.text
    if not (text := line.lstrip()):
        return []
    if not underline or location.columns is None:
        return [f"  {text}"]
    raw, indent, (start, end) = (
        line.encode(errors="replace"),
        len(line) - len(text),
        location.columns,
    )
    before, inside = (part.decode(errors="replace") for part in (raw[indent:start], raw[start:end]))
    return [f"  {text}", f"  {' ' * _width(before)}{'^' * _width(inside)}"]


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in printable(text))
