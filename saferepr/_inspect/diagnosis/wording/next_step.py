"""Commands that run this program again, for the user to paste."""

from __future__ import annotations

import os
import sys

from saferepr._base.storing.secrets import Secrets
from saferepr._base.text import command_line


def rerun_with(prefix: str) -> str:
    """`prefix` is a command or a variable, which goes before the program's own command."""
    python, *arguments = sys.orig_argv
    words = [os.path.basename(python), *arguments]
    if arguments and os.path.basename(arguments[0]) == "saferepr":
        words = ["saferepr", *arguments[1:]]
    if os.name == "nt" and "=" in prefix:
        prefix = f'set "{prefix}" &&'
    return f"{prefix} {Secrets().hidden_in(command_line(words))}"
