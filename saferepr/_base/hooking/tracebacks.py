"""Keeps the frames of saferepr's wrappers out of the program's tracebacks."""

from __future__ import annotations

from saferepr._base.places import PACKAGE


def drop_own_frames(error: BaseException) -> None:
    """Call it in a wrapper's `except` clause, ahead of a bare `raise`, which adds no frame."""
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code.co_filename.startswith(PACKAGE):
        traceback = traceback.tb_next
    # This goes around the exception's own `__setattr__`, which a frozen dataclass refuses.
    BaseException.with_traceback(error, traceback)
