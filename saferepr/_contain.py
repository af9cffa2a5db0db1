"""The one place where saferepr's own failures are kept from the user's program."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager


def swallow(error: Exception) -> None:
    """Drop an internal error, unless SAFEREPR_DEBUG asks to see what the fallbacks hide."""
    if os.environ.get("SAFEREPR_DEBUG"):
        raise error


@contextmanager
def contained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        swallow(error)
