"""Tells from the stack what a framework is drawing batches for."""

from __future__ import annotations

import sys
from types import FrameType

from saferepr._base.places import Owner, owner_of

_DEEPEST = 40

_BY_TRAINERS_METHOD = {"train": "training", "evaluate": "evaluation", "predict": "prediction"}
_LIGHTNINGS_LOOPS = ("lightning.pytorch.loops", "pytorch_lightning.loops")
_BY_LIGHTNINGS_LOOP = {
    "training_epoch_loop": "training",
    "evaluation_loop": "evaluation",
    "prediction_loop": "prediction",
}


def purpose_of_drawing() -> str | None:
    """What transformers' Trainer or Lightning is doing, or None if the user's code is drawing."""
    frame: FrameType | None = sys._getframe()
    for _depth in range(_DEEPEST):
        if frame is None or owner_of(frame.f_code.co_filename) is Owner.USER:
            break
        module = name if type(name := frame.f_globals.get("__name__")) is str else ""
        home, _, file = module.rpartition(".")
        if module == "transformers.trainer" and frame.f_code.co_name in _BY_TRAINERS_METHOD:
            return _BY_TRAINERS_METHOD[frame.f_code.co_name]
        if home in _LIGHTNINGS_LOOPS and file in _BY_LIGHTNINGS_LOOP:
            return _BY_LIGHTNINGS_LOOP[file]
        frame = frame.f_back
    return None
