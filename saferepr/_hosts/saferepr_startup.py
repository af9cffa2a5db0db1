"""Runs a callback inside the user's first CUDA call, unseen by debuggers and by Dynamo."""

from __future__ import annotations

from collections.abc import Callable

from saferepr import _torch
from saferepr._saferepr_untraced import untraced


def on_cuda_start(callback: Callable[[], None]) -> None:
    def started() -> None:
        untraced(callback)

    _torch.hide_from_dynamo(started)
    _torch.when_cuda_starts(started)
