"""Replaces attributes of torch, pydevd and Python, and puts them back."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_INHERITED = object()


@dataclass(frozen=True)
class _Patch:
    owner: object
    name: str
    original: object
    replacement: Callable[[], object]

    @property
    def present(self) -> object:
        return vars(self.owner).get(self.name, _INHERITED)


class Patches:
    """Patches that are undone together. Making one of them a second time does nothing."""

    def __init__(self) -> None:
        self._made: dict[tuple[int, str], _Patch] = {}

    def __bool__(self) -> bool:
        return bool(self._made)

    def wrap(self, owner: object, name: str, wrapper_of: Callable[[Any], object]) -> None:
        """Replace an attribute by what `wrapper_of` makes of it, if this version has it."""
        if hasattr(owner, name) and not self._is_made(owner, name):
            wrapper, key = wrapper_of(getattr(owner, name)), (id(owner), name)
            # The original may be the user's own hook, so it is forgotten with its wrapper.
            self._make(owner, name, weakref.ref(wrapper, lambda _: self._made.pop(key, None)))

    def set(self, owner: object, name: str, replacement: object) -> None:
        if not self._is_made(owner, name):
            self._make(owner, name, lambda: replacement)

    def undo(self) -> None:
        """A patch that another library has wrapped in turn stays, so it must pass calls through."""
        for key, patch in list(self._made.items()):
            if patch.present is patch.replacement():
                if patch.original is _INHERITED:
                    delattr(patch.owner, patch.name)
                else:
                    setattr(patch.owner, patch.name, patch.original)
                self._made.pop(key, None)

    def _make(self, owner: object, name: str, replacement: Callable[[], object]) -> None:
        original = vars(owner).get(name, _INHERITED)
        self._made[id(owner), name] = _Patch(owner, name, original, replacement)
        setattr(owner, name, replacement())

    def _is_made(self, owner: object, name: str) -> bool:
        """Whether it is in force. An interrupt may have come between noting it and making it."""
        patch = self._made.get((id(owner), name))
        return patch is not None and patch.present is not patch.original
