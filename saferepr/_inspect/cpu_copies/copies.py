"""The CPU copies that stand for dead tensors while a person, or `rescued()`, computes with them."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch

from saferepr._base.errors import SafereprError
from saferepr._base.views import View
from saferepr._inspect.cpu_copies.recover import recover
from saferepr._inspect.display.numbers import dtype_name
from saferepr._inspect.evidence import sources
from saferepr._watch.device.interface import UnreadableError

_MOST_KEPT = 512 << 20


class Copies:
    """CPU copies of dead tensors, one for the same bytes. Torch functions must be disabled."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._warned = warn, set[View]()
        self._memory = weakref.WeakValueDictionary[object, torch.UntypedStorage]()
        self._shared = weakref.WeakValueDictionary[int, torch.UntypedStorage]()
        self._kept: list[torch.UntypedStorage] = []
        self._room = _MOST_KEPT

    def is_shared(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` shares a copy's memory, so that a write to it would falsify others."""
        return bool(View.of(tensor)) and id(tensor.untyped_storage()) in self._shared

    def fresh(self, tensor: torch.Tensor) -> torch.Tensor:
        if (view := View.of(tensor)) is None:
            copy: torch.Tensor = recover(tensor, strict=True)
            return copy
        return view.with_flags(self._load(view, self.check(tensor, view)))

    def shared(self, tensor: torch.Tensor) -> torch.Tensor:
        view = View.of(tensor)
        if view is None or view.has_gaps:
            copy = self.fresh(tensor)
        else:
            copy = view.with_flags(view.over(self._memory_of(view, self.check(tensor, view))))
        if view and view.span:
            self._shared[id(copy.untyped_storage())] = copy.untyped_storage()
        return copy

    def check(self, tensor: torch.Tensor, view: View) -> sources.Access:
        access = sources.access_to(tensor, view)
        if access.source == "unsure" and view not in self._warned:
            self._warned.add(view)
            self._warn(f"saferepr: {_name(view)} is unsure and may hold leftovers: {access.reason}")
        if access.read is None:
            raise refusal(view, access)
        return access

    def _memory_of(self, view: View, access: sources.Access) -> torch.UntypedStorage:
        key = view.device, view.address, view.span
        if (memory := self._memory.get(key)) is None:
            memory = self._memory[key] = self._load(view, access).untyped_storage()
            if view.span <= self._room:
                self._room -= view.span
                self._kept.append(memory)
        return memory

    def _load(self, view: View, access: sources.Access) -> torch.Tensor:
        if access.read is None:
            raise refusal(view, access)
        try:
            return view.load(access.read)
        except UnreadableError as error:
            failed = sources.fallback(view, access, error)
        return self._load(view, failed)


def _name(view: View) -> str:
    return f"the {dtype_name(view.dtype)}{list(view.shape)} tensor on {view.device}"


def refusal(view: View, access: sources.Access) -> SafereprError:
    if access.source == "uncomputed":
        return SafereprError(
            f"{_name(view)} is uncomputed: it was made after the device had stopped, so it was "
            "never computed and has no values"
        )
    return SafereprError(f"{_name(view)} is lost: {access.reason}")
