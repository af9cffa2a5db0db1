"""A diagnosis, and its report. Needs no torch."""

from __future__ import annotations

import copy
import html
import math
import unicodedata
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypedDict, cast

from saferepr._base.contain import Failures
from saferepr._base.places import Location, Place
from saferepr._base.source_code import lines_of_statement
from saferepr._base.state import session
from saferepr._base.text import printable

if TYPE_CHECKING:
    from saferepr._inspect.diagnosis.finding.guilty_variable import GuiltyVariable
    from saferepr._inspect.evidence.culprit import Culprit
    from saferepr._watch.non_finite.alarm import Alarm
    from saferepr._watch.recorder.call import Call, KernelCall

_MOST_LINES = 16

Kind = Literal[
    "bad-operand", "device-mismatch", "kernel-fault", "non-finite", "out-of-memory", "unknown"
]
# A replay on the CPU cannot show these kinds, so none is offered for them.
ONLY_ON_A_GPU = {
    "device-mismatch": "a device mismatch",
    "out-of-memory": "that a GPU is out of memory",
}


class Row(NamedTuple):
    label: str
    text: str


class PrettyPrinter(Protocol):
    """The printer that IPython passes to `_repr_pretty_`."""

    def text(self, text: str) -> None: ...


class AllowedDict(TypedDict):
    min: float | None
    max: float | None
    also: int | None


class VariableDict(TypedDict):
    name: str
    position: list[int]


class HolderDict(TypedDict):
    name: str
    bytes: int
    shared_with: list[str]


class DiagnosisDict(TypedDict):
    kind: Kind
    device: str | None
    operator: str | None
    stack: list[Place]
    user: Place | None
    surfaced: Place | None
    module: str | None
    operand: str | None
    value: float | str | None
    position: list[int] | None
    count: int | None
    allowed: AllowedDict | None
    after: Place | None
    before: Place | None
    hint: str | None
    # A fault file of the first release has none of these.
    variable: VariableDict | None
    records: list[int | str] | None
    counters: dict[str, int] | None
    kernel: str | None
    # A fault file of the second release lacks these.
    dataset: str | None
    holders: list[HolderDict] | None


@dataclass(frozen=True)
class Facts:
    """A diagnosis's facts, which the reference describes under the same names. None is unknown."""

    kind: Kind
    device: str | None
    operator: str | None = None
    stack: list[Location] = field(default_factory=list)
    user: Location | None = None
    surfaced: Location | None = None
    module: str | None = None
    operand: str | None = None
    value: float | str | None = None
    position: list[int] | None = None
    count: int | None = None
    allowed: AllowedDict | None = None
    after: Location | None = None
    before: Location | None = None
    hint: str | None = None
    variable: VariableDict | None = None
    records: list[int | str] | None = None
    counters: dict[str, int] | None = None
    kernel: str | None = None
    dataset: str | None = None
    holders: list[HolderDict] | None = None


@dataclass(eq=False, repr=False)
class Diagnosis:
    """What went wrong, where, and on what evidence. `str()` is the report."""

    _headline: str
    _facts: Facts
    _excerpt: list[str] = field(default_factory=list)
    _rows: list[Row] = field(default_factory=list)
    # A replay needs the noted call. It stays behind when a diagnosis is pickled.
    _culprit: Culprit | None = None
    _variable: GuiltyVariable | None = None
    _kernel_call: KernelCall | None = None
    _alarm: Alarm | None = None

    def __post_init__(self) -> None:
        for part, error in list(session.part(Failures).by_part.items()):
            self._rows.append(
                Row("note", f"part of saferepr was off, since {part} failed: {error}")
            )

    def to_dict(self) -> DiagnosisDict:
        return cast(DiagnosisDict, {key: _as_json(fact) for key, fact in vars(self._facts).items()})

    def __str__(self) -> str:
        return report_of(self)

    def __repr__(self) -> str:
        return f"<Diagnosis: {printable(self._headline)}>"

    def _repr_pretty_(self, printer: PrettyPrinter, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | dict.fromkeys(("_culprit", "_variable", "_kernel_call", "_alarm"))


# These are functions, so that the class has no more public names than the reference lists.


def headline_of(diagnosis: Diagnosis) -> str:
    return printable(diagnosis._headline)


def facts_of(diagnosis: Diagnosis) -> Facts:
    return diagnosis._facts


def culprit_of(diagnosis: Diagnosis | None) -> Culprit | None:
    return diagnosis._culprit if diagnosis else None


def call_of(diagnosis: Diagnosis | None) -> Call | KernelCall | None:
    """The culprit's call, or the kernel's in which the device stopped."""
    if diagnosis is None:
        return None
    return diagnosis._culprit.call if diagnosis._culprit else diagnosis._kernel_call


def alarm_of(diagnosis: Diagnosis | None) -> Alarm | None:
    return diagnosis._alarm if diagnosis else None


def variable_of(diagnosis: Diagnosis | None) -> GuiltyVariable | None:
    return diagnosis._variable if diagnosis else None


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
    """The number, or its text if JSON cannot hold it exactly."""
    exact = abs(number) <= 2**53 if isinstance(number, int) else math.isfinite(number)
    return number if exact else str(number)


def _as_json(fact: object) -> object:
    if isinstance(fact, Location):
        return fact.to_dict()
    return [_as_json(item) for item in fact] if isinstance(fact, list) else copy.deepcopy(fact)


def quoted(location: Location, underline: bool = True) -> list[str]:
    """The statement at a location, with its expression underlined where Python records that."""
    if not location.text.strip():
        return []
    numbers = lines_of_statement(location)
    first = max(numbers.start, min(location.line - 2, numbers.stop - _MOST_LINES))
    lines = {
        number: Location(location.file, number, location.function).text
        for number in range(first, min(numbers.stop, first + _MOST_LINES))
    }
    indent = min(len(line) - len(line.lstrip()) for line in lines.values() if line)
    shown = ["  …"] if first > numbers.start else []
    for number, line in lines.items():
        shown.append(f"  {line[indent:]}")
        if underline and location.columns and number == location.line:
            raw, (start, end) = line.encode(errors="replace"), location.columns
            before, inside = (
                p.decode(errors="replace") for p in (raw[indent:start], raw[start:end])
            )
            shown.append(f"  {' ' * _width(before)}{'^' * _width(inside)}")
    return shown + (["  …"] if first + _MOST_LINES < numbers.stop else [])


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in printable(text))
