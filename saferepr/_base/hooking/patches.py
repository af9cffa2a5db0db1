"""Replaces attributes of torch, pydevd and Python, and puts them back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_INHERITED = object()


@dataclass(frozen=True)
class _Patch:
    owner: object
    name: str
    original: object
    replacement: object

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
            self.set(owner, name, wrapper_of(getattr(owner, name)))

    def set(self, owner: object, name: str, replacement: object) -> None:
        if not self._is_made(owner, name):
            original = vars(owner).get(name, _INHERITED)
            self._made[id(owner), name] = _Patch(owner, name, original, replacement)
            setattr(owner, name, replacement)

    def undo(self) -> None:
        """A patch that another library has wrapped in turn stays, so it must pass calls through."""
        for key, patch in list(self._made.items()):
            if patch.present is patch.replacement:
                if patch.original is _INHERITED:
                    delattr(patch.owner, patch.name)
                else:
                    setattr(patch.owner, patch.name, patch.original)
                del self._made[key]

    def _is_made(self, owner: object, name: str) -> bool:
        """An interrupt may have come between noting a patch and making it."""
        patch = self._made.get((id(owner), name))
        return patch is not None and patch.present is not patch.original
