"""Explains the log of a run that had no saferepr, in flat memory. Needs no torch."""

from __future__ import annotations

import codecs
import html
import re
from collections import Counter
from collections.abc import Iterator
from typing import BinaryIO

from saferepr._base.text import counted, listed, one_line, printable
from saferepr._hosts.cli.assertions import DISGUISES, FAULTS, loosely, meaning_of
from saferepr._hosts.cli.platforms import PLATFORMS, next_step
from saferepr._inspect.diagnosis.diagnosis import Row, row_lines

_CHUNK = 1 << 18
_LONGEST_RECORD = 4096  # C++ signatures make long lines.
_MOST_ASSERTIONS = 20

_TAG = re.compile(r"</?(code|pre|span|br|p|div|b|i|em|strong)( [^<>]{0,200})?/?>")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# A terminal or an editor may have broken a line anywhere, so all line ends are taken out.
_CLEANED = str.maketrans({"\xa0": " ", "\u202f": " ", **dict.fromkeys("\ufeff\u200b\r\n")})
_OPEN, _CLOSE = "[`'\u2018]?", "[`'\u2019]?"
_ASSERTION = re.compile(
    rf"[Aa]ssertion\s*failed:\s*`(?P<current>.{{0,400}}?)`"
    rf"|[Aa]ssertion(?!Error|s\b)\s*{_OPEN}(?P<older>((?!ssertion).){{1,400}}?){_CLOSE}\s*failed"
)
_FROM_A_KERNEL = re.compile(r"(thread:\s*\[[\d,\s]+\]:?|Device-side)\s*$")
_PLACE = re.compile(r"([\w-]+\.(?:cuh?|h|hip|py|cpp)):\d+:")
_OPERATOR = re.compile(r"\s*(&&|\|\||[<>=!]=|<)\s*")
_FAULTS = {name: re.compile(loosely(pattern)) for name, pattern in FAULTS.items()}
_MISMATCH = re.compile(
    loosely("Expected all tensors to be on the same device|indices should be either on cpu")
)


def _encoding(head: bytes) -> str:
    for mark, name in ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32")):
        if head.startswith(mark):
            return name
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for name, zeros in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if zeros.count(0) > len(zeros) * 0.7:
            return name
    return "utf-8"


def _texts(log: BinaryIO) -> Iterator[str]:
    data = log.read(_CHUNK)
    decoder = codecs.getincrementaldecoder(_encoding(data[:1024]))(errors="replace")
    while data:
        # NULs are what is left where PowerShell appended UTF-16 to a log in UTF-8.
        yield decoder.decode(data).replace("\0", "")
        data = log.read(_CHUNK)


def _windows(log: BinaryIO) -> Iterator[tuple[str, int]]:
    """Overlapping stretches of clean text, each with the offset at which its new part begins."""
    tail = ""
    for text in _texts(log):
        cleaned = _COLOUR.sub("", html.unescape(_TAG.sub("", (tail + text).translate(_CLEANED))))
        yield cleaned, len(tail)
        tail = cleaned[-_LONGEST_RECORD:]


class _Findings:
    def __init__(self) -> None:
        self.assertions: Counter[tuple[str, str]] = Counter()
        self.contexts: dict[tuple[str, str], str] = {}
        self.faults: dict[str, None] = {}
        self.disguises: dict[str, None] = {}
        self.mismatch = False
        self.platforms: set[str] = set()

    def scan(self, text: str, new_from: int) -> None:
        for found in _ASSERTION.finditer(text) if "ssertion" in text else ():
            if found.end() > new_from:
                self._add(text, found)
        self.faults |= {name: None for name, pattern in _FAULTS.items() if pattern.search(text)}
        self.disguises |= {found[0]: None for found in DISGUISES.finditer(text)}
        self.platforms |= {name for name, each in PLATFORMS.items() if each.sign.search(text)}
        self.mismatch |= bool(_MISMATCH.search(text))

    def _add(self, text: str, found: re.Match[str]) -> None:
        before = text[max(0, found.start() - _LONGEST_RECORD) : found.start()]
        before = before[before.rfind("ssertion") + 1 :]
        is_a_kernels = bool(_FROM_A_KERNEL.search(before[-60:]))
        places = list(_PLACE.finditer(before)) if is_a_kernels else []
        place = places[-1] if places else None
        condition = " ".join(
            _OPERATOR.sub(r" \1 ", found["current"] or found["older"] or "").split()
        )
        # Without a kernel's prefix, it counts only if its text is known to be a kernel's.
        if not (is_a_kernels or meaning_of(condition)):
            return
        key = self._key(place[1] if place else "", condition)
        if key in self.assertions or len(self.assertions) < _MOST_ASSERTIONS:
            self.assertions[key] += 1
            self.contexts.setdefault(key, before[place.end() :] if place else "")

    def _key(self, file: str, condition: str) -> tuple[str, str]:
        """A line that was broken at a space has lost it, and is still the same."""
        squeezed = condition.replace(" ", "")
        same = (k for k in self.assertions if k[0] == file and k[1].replace(" ", "") == squeezed)
        return next(same, (file, condition))

    def blocks(self) -> Iterator[list[str]]:
        for (file, condition), count in self.assertions.items():
            meaning = meaning_of(f"{file} {condition}") or meaning_of(
                self.contexts[file, condition]
            )
            rows: list[Row] = [Row("assertion", f"`{one_line(condition)}`")]
            rows.append(Row("seen", f"{counted(count, 'time')}{f', in {file}' if file else ''}"))
            if meaning:
                rows += [Row("from", meaning.operators), Row("requires", meaning.requires)]
            else:
                rows.append(
                    Row("from", "a kernel that saferepr does not know, such as an extension's")
                )
            yield row_lines(rows)


def explanation_of(log: BinaryIO) -> str:
    findings = _Findings()
    for text, new_from in _windows(log):
        findings.scan(text, new_from)
    rows: list[Row] = []
    disguises = listed(list(findings.disguises), 4)
    if findings.assertions or findings.faults:
        what = (
            "device-side assert triggered" if findings.assertions else next(iter(findings.faults))
        )
        headline = f"this log shows a fault: {what}"
        if not findings.assertions:
            rows.append(Row("note", "it has no assertion line, so the operator is unknown"))
        if disguises:
            rows.append(Row("note", f"probably only effects of the fault: {disguises}"))
        rows.append(Row("note", "kernels run late, so the traceback's line is often not at fault"))
    elif disguises:
        headline = f"this log may show a fault in disguise: {disguises}"
        rows.append(
            Row("note", "a dead context can look like this, but so can low memory or a bad install")
        )
    elif findings.mismatch:
        headline = (
            "this log shows a device mismatch: tensors on different devices met in one operator"
        )
    else:
        return "saferepr: none found: this log shows no CUDA fault"
    rows.append(Row("next", next_step(findings.platforms)))
    blocks = [[f"saferepr: {headline}"], *findings.blocks(), row_lines(rows)]
    return printable("\n\n".join("\n".join(block) for block in blocks))
