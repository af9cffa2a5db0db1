"""The one wrapper that puts marks around a call.

Python leaves a frame out of a warning's `stacklevel` if its file's name has both "importlib" and
"_bootstrap" in it. This file is so named to keep warnings pointing where they do without saferepr.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from saferepr._base import _torch
from saferepr._base.hooking.tracebacks import drop_own_frames
from saferepr._base.hooking.untraced import untraced
from saferepr._watch.recorder.open_call import Begin, OpenCall, failing_open


def with_marks(
    function: Callable[..., object], applies: Callable[[tuple[Any, ...]], bool], begin: Begin
) -> Callable[..., object]:
    """Wrap `function`. `applies` looks quickly at the arguments, and lets other calls pass."""

    @functools.wraps(function)
    def marked(*args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        call = None
        try:
            if applies(args):
                call = untraced(OpenCall, args, kwargs, sys._getframe().f_back)
                if refusal := untraced(failing_open, begin, call):
                    raise refusal
            result = function(*args, **kwargs)
            if call:
                untraced(failing_open, OpenCall.end, call)
            return result
        except BaseException as error:
            refusal = None  # It would form a cycle with its traceback.
            if call:
                untraced(failing_open, OpenCall.end, call)
            # PyCharm's "On raise" stops only in the innermost frame of a traceback.
            drop_own_frames(error)
            raise

    _torch.hide_from_dynamo(applies)
    _torch.hide_from_dynamo(marked, with_callees=False)
    return marked
