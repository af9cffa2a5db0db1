"""The command `saferepr explain`."""

from __future__ import annotations

import sys

from saferepr._base.colour import print_report
from saferepr._base.errors import SafereprError
from saferepr._base.text import say
from saferepr._hosts.cli.log import explanation_of


def explain(path: str | None) -> int:
    if path is None or path == "-":
        if sys.stdin.isatty():
            say("Paste the log, then press Ctrl-D (on Windows, Ctrl-Z and Enter).")
        text = explanation_of(sys.stdin.buffer)
    else:
        try:
            with open(path, "rb") as log:
                text = explanation_of(log)
        except OSError as error:
            raise SafereprError(f"{path} cannot be read: {error.strerror}") from None
    print_report(text)
    return 0
