"""Waits for the program to import a module, so that saferepr never has to import it first."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from saferepr._base.contain import contained
from saferepr._base.hooking.tracebacks import drop_own_frames
from saferepr._base.hooking.untraced import untraced


def after_import(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call back with the module once it has been imported, which may be now."""
    if module := sys.modules.get(name):
        callback(module)
    elif not any(_is_waiting(finder, name, callback) for finder in sys.meta_path):
        sys.meta_path.insert(0, _ImportWatcher(name, callback))


def _is_waiting(finder: object, name: str, callback: object) -> bool:
    if not isinstance(finder, _ImportWatcher) or finder.done:
        return False
    return (finder.name, finder.callback) == (name, callback)


class _ImportWatcher:
    def __init__(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        self.name, self.callback = name, callback
        self.searching = self.done = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name or self.searching or self.done:
            return None
        self.searching = True
        try:
            spec = untraced(_search, name, path)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec, self)  # type: ignore[assignment]
        return spec


def _search(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)


class _NotifyingLoader:
    def __init__(self, spec: ModuleSpec, watcher: _ImportWatcher) -> None:
        self._spec, self._watcher = spec, watcher
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        try:
            self._loader.exec_module(module)
        except BaseException as error:
            drop_own_frames(error)
            raise
        # Left on sys.meta_path: another thread may be iterating over that list.
        self._watcher.done = True
        untraced(_call_back, self._watcher.callback, module)


def _call_back(callback: Callable[[ModuleType], object], module: ModuleType) -> None:
    with contained("starting"):
        callback(module)
