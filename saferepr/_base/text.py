"""Wording shared by every message."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence

from saferepr._base.interrupts import ignoring

MAY_HAVE_CHANGED = "(may have changed since)"

# These are control characters but tab and newline, bidirectional overrides, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with everything that could steer a terminal spelled out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str, limit: int = 200) -> str:
    line = printable(" ".join(text[: limit * 4].split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str], limit: int = 6) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def size_text(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def command_line(words: Sequence[str]) -> str:
    """The words as one command, quoted for the platform's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def say(text: str) -> None:
    """Write a message to standard error."""
    write_to_stderr(printable(text) + "\n")


def write_to_stderr(text: str) -> None:
    """Write to standard error. If that is closed, full or gone, only the text is lost."""
    with ignoring(Exception):
        sys.stderr.write(text)
        sys.stderr.flush()


def stderr_is_terminal() -> bool:
    with ignoring(Exception):
        return sys.stderr.isatty()
    return False
