"""The global generators of Python, NumPy and torch, which every attempt seeds alike."""

from __future__ import annotations

import pickle
import random
import sys

import torch


def seed_all(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def states() -> object:
    """A value that changes whenever one of the generators is drawn from."""
    numpy = sys.modules.get("numpy")
    of_numpy = pickle.dumps(numpy.random.get_state()) if numpy else None
    return random.getstate(), torch.get_rng_state().tolist(), of_numpy
