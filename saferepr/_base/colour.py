"""Colours a report for a terminal. It goes by the report's layout, so saved ones get it too."""

from __future__ import annotations

import os
import re
import sys
from typing import TextIO

from saferepr._base.interrupts import ignoring
from saferepr._base.text import printable, write_to_stderr

_BOLD, _RED, _CYAN = "1", "1;31", "36"
_HEADLINE = re.compile(r"^saferepr(?: replay)?: .*", re.MULTILINE)
_UNDERLINE = re.compile(r"(?<= )\^+$", re.MULTILINE)
_LABEL = re.compile(r"(?<=^  )(?=[a-z]+ {2,}.)(?=.{9} \S)[a-z]+", re.MULTILINE)


def _shows_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    # The old Windows console would print the codes. The newer terminals name themselves.
    if os.name == "nt" and not {"WT_SESSION", "TERM_PROGRAM"} & set(os.environ):
        return False
    with ignoring(Exception):  # It may be closed or gone.
        return stream.isatty()
    return False


def coloured(report: str, stream: TextIO) -> str:
    """The report, in colour if the stream shows that. It must be printable already."""
    if _shows_colour(stream):
        for pattern, style in ((_LABEL, _CYAN), (_UNDERLINE, _RED), (_HEADLINE, _BOLD)):
            report = pattern.sub(f"\x1b[{style}m\\g<0>\x1b[0m", report)
    return report


def print_report(report: object) -> None:
    print(coloured(str(report), sys.stdout), flush=True)


def say_report(report: str) -> None:
    write_to_stderr(coloured(printable(report), sys.stderr) + "\n")
