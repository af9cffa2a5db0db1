"""What a fault file holds so that a replay can tell the fault from another broken rule."""

from __future__ import annotations

import hashlib

import torch

from saferepr._base.places import Place
from saferepr._base.views import host_bytes, plain_torch
from saferepr._inspect.evidence.culprit import gather
from saferepr._inspect.evidence.recall import scopes_of
from saferepr._watch.recorder.active import recorder


def operand_digest(values: torch.Tensor) -> str:
    with plain_torch():
        memory, buffer = host_bytes(values.numel() * values.element_size())
        memory.view(values.dtype).copy_(values.flatten())
    return hashlib.sha256(buffer).hexdigest()


def places_ruled_out() -> list[Place]:
    """The lines whose calls had marks, which would have told if one of them were the culprit."""
    if (evidence := gather()) is None:
        return []
    suspects = {s.location for marked in evidence.unreadable for s in scopes_of(marked.call)[-1:]}
    return [place.to_dict() for place in recorder().marked_places() - suspects]
