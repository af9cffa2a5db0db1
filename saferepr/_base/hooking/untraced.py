"""Keeps debuggers out of saferepr.

They are told to skip the package's own files. Code that runs inside the user's calls reaches any
other Python code, such as torch's, only through `untraced`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from saferepr._base.state import session

T = TypeVar("T")


def untraced(function: Callable[..., T], *args: Any) -> T:
    """Call `function` where no debugger can step, break or stop on an exception."""
    if not session.has_debugger or sys.getprofile() is not None:
        return function(*args)
    results: list[T] = []
    errors: list[BaseException] = []

    # Inside a profile callback no events fire, under sys.settrace and sys.monitoring alike.
    def once(*_: object) -> None:
        sys.setprofile(None)
        try:
            results.append(function(*args))
        except BaseException as error:
            errors.append(error)

    sys.setprofile(once)
    sys.setprofile(None)  # This call is the event that runs `once`.
    if errors:
        raise errors.pop()
    # No event fires in a debugger's own callback, which is untraced already.
    return results.pop() if results else function(*args)
