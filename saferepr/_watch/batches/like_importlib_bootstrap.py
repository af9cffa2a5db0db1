"""The wrappers whose frames lie between a loader and the user's code.

Python leaves a frame out of a warning's `stacklevel` if its file's name has both "importlib" and
"_bootstrap" in it. This file is so named to keep warnings pointing where they do without saferepr.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from saferepr._base import _torch
from saferepr._base.hooking.tracebacks import drop_own_frames
from saferepr._base.hooking.untraced import untraced


def followed_by(note: Callable[..., object], method: Any) -> Callable[..., object]:
    """Wrap `method`, so that its result passes through `note`, along with its arguments."""

    @functools.wraps(method)
    def followed(*args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        try:
            result = method(*args, **kwargs)
        except BaseException as error:
            drop_own_frames(error)
            raise
        return untraced(note, result, *args)

    _torch.hide_from_dynamo(followed, with_callees=False)
    return followed


def collate_between(
    before: Callable[[Any], bytes],
    collate: Any,
    after: Callable[[Any, bytes], object],
    records: Any,
) -> object:
    """Call `collate`, and give `after` both the batch and what `before` made of the records."""
    __tracebackhide__ = True
    noted = untraced(before, records)
    try:
        batch = collate(records)
    except BaseException as error:
        drop_own_frames(error)
        raise
    return untraced(after, batch, noted)


_torch.hide_from_dynamo(collate_between, with_callees=False)
