"""Lets one replay import the user's modules in two versions: as they ran, and as they are now."""

from __future__ import annotations

import importlib.machinery
import linecache
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, ModuleType

from saferepr._base.hooking.patches import Patches
from saferepr._base.running_code import users_modules

_Loader = importlib.machinery.SourceFileLoader
_GetCode = Callable[[_Loader, str], CodeType | None]

_patches = Patches()


class Versions:
    """Both versions' texts, held so that saving a file during a replay changes nothing."""

    def __init__(self, now: Mapping[str, str], then: Mapping[str, str], edited: list[str]) -> None:
        self._now, self._then, self._edited = now, {**now, **then}, set(edited)
        self._own = set(sys.modules)
        self._modules_then: dict[str, ModuleType] = {}
        self._use(now)
        _patches.wrap(_Loader, "get_code", self._compiling_the_texts)

    def _compiling_the_texts(self, get_code: _GetCode) -> _GetCode:
        def from_text(loader: _Loader, name: str) -> CodeType | None:
            if (text := self._texts.get(loader.path)) is None:
                return get_code(loader, name)
            return compile(text, loader.path, "exec", dont_inherit=True)

        return from_text

    def _use(self, texts: Mapping[str, str]) -> None:
        self._texts = texts
        for file, text in texts.items():
            linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file

    @contextmanager
    def as_it_ran(self) -> Iterator[None]:
        """Swaps all of the user's modules, since each holds on to what it has imported."""
        is_swapped = any(module.__file__ in self._edited for module in self._imported().values())
        modules_now = self._swap_for(self._modules_then) if is_swapped else {}
        self._use(self._then)
        try:
            yield
        finally:
            self._use(self._now)
            if is_swapped:
                self._modules_then = self._swap_for(modules_now)

    def _imported(self) -> dict[str, ModuleType]:
        return {name: module for name, module in users_modules().items() if name not in self._own}

    def _swap_for(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        files = {f"{name}." for name in self._imported()}
        # A folder without an `__init__.py` has no file, but it too holds on to its modules.
        names = [
            name
            for name in list(sys.modules)
            if name not in self._own and any(each.startswith(f"{name}.") for each in files)
        ]
        removed = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(modules)
        return removed
