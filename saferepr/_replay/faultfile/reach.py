"""Which globals of the user's modules the code in a fault file may read."""

from __future__ import annotations

import ast
import dis
import functools
import re
import sys
import types
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

from saferepr._base.interrupts import ignoring
from saferepr._base.places import Owner, owner_of
from saferepr._base.running_code import codes_in, users_modules
from saferepr._base.walking import closure_of, members
from saferepr._replay.restart.environment import MAIN

_MOST_OBJECTS = 50_000
_MOST_MEMBERS = 1000
_DOTTED_NAME = re.compile(r"[\w.]+")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
# With these, code can read a global whose name it does not spell out.
_READ_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__"}
_READ_ANY_GLOBAL = {"globals", "eval"}


class Reach:
    def __init__(self) -> None:
        self._modules = {n: m for n, m in users_modules().items() if n == m.__name__}
        self._names_by_module: dict[str, set[str]] = defaultdict(set)
        self._attributes: set[str] = set()
        self.files: set[str] = set()  # These hold the user's functions that may run.
        self._waiting: deque[object] = deque()
        self._seen: dict[int, object] = {}

    def add(self, value: object) -> None:
        """Adds a function, class or module that a start holds, or the class of an object."""
        if id(value) not in self._seen and len(self._seen) < _MOST_OBJECTS:
            self._seen[id(value)] = value
            self._waiting.append(value)

    def add_statements(self, statements: Iterable[ast.AST], namespace: dict[str, object]) -> None:
        """Adds the statements that a `frame` start runs."""
        dotted = _DOTTED_NAME.findall("\n".join(map(ast.unparse, statements)))
        words = {word for name in dotted for word in name.split(".")}
        self._attributes |= words
        self._import([name.strip(".") for name in dotted], namespace)
        if words & _READ_ANY_ATTRIBUTE:
            self._read_whole(namespace.get(word) for word in words)

    def globals_read(self) -> dict[str, dict[str, object]]:
        """The values of the globals that may be read, by module and name."""
        while True:
            while self._waiting:
                self._follow(self._waiting.popleft())
            found = {name: self._read_from(name) for name in list(self._names_by_module)}
            for values in found.values():
                for value in values.values():
                    self.add(value)
            if not self._waiting:
                return found

    def _read_from(self, module: str) -> dict[str, object]:
        names = self._names_by_module[module] | self._attributes
        return {k: v for k, v in list(vars(self._modules[module]).items()) if k in names}

    def _follow(self, value: Any) -> None:
        cls = type(value)
        if cls is types.FunctionType and owner_of(value.__code__.co_filename) is Owner.USER:
            self.files.add(value.__code__.co_filename)
            self._follow_code(value.__code__, value.__globals__)
        elif cls is types.ModuleType and value in self._modules.values():
            self._follow_import_of(value)
        for part in _parts_of(value):
            self.add(part)

    def _follow_code(self, code: types.CodeType, namespace: dict[str, object]) -> None:
        steps = [step for each in codes_in(code) for step in dis.get_instructions(each)]
        loaded = {step.argval for step in steps if step.opname in _LOADS_GLOBAL}
        attributes = {step.argval for step in steps if step.opname in _LOADS_ATTRIBUTE}
        texts = {
            step.argval
            for step in steps
            if step.opname == "LOAD_CONST" and type(step.argval) is str
        }
        self._attributes |= attributes | texts
        self._import([step.argval for step in steps if step.opname == "IMPORT_NAME"], namespace)
        for name in loaded & namespace.keys():
            self.add(namespace[name])
        if (home := self._modules.get(str(namespace.get("__name__")))) is not None:
            self.add(home)
            self._names_by_module[home.__name__] |= loaded
            self._read_whole([home] if loaded & _READ_ANY_GLOBAL else [])
        if (loaded | attributes) & _READ_ANY_ATTRIBUTE:
            self._read_whole(namespace.get(name) for name in loaded)

    def _follow_import_of(self, module: types.ModuleType) -> None:
        """A module's top level runs again in the replay, and may read other modules' options."""
        self._names_by_module.setdefault(module.__name__, set())
        if module.__name__ in MAIN:
            return
        with ignoring(Exception):  # Its file may be gone, or edited into nonsense.
            loader: Any = module.__loader__
            steps = list(dis.get_instructions(loader.get_code(module.__name__)))
            self._attributes |= {step.argval for step in steps if step.opname in _LOADS_ATTRIBUTE}
            self._import([s.argval for s in steps if s.opname == "IMPORT_NAME"], vars(module))

    def _import(self, names: Iterable[str], namespace: dict[str, object]) -> None:
        package = namespace.get("__package__") or ""
        for name in names:
            for spelling in {name, f"{package}.{name}".rstrip(".")} & self._modules.keys():
                self.add(self._modules[spelling])

    def _read_whole(self, values: Iterable[object]) -> None:
        for value in values:
            if type(value) is types.ModuleType and value.__name__ in self._modules:
                self._names_by_module[value.__name__] |= set(vars(value))


def _parts_of(value: Any) -> Iterator[object]:
    """The parts of `value` that may hold more of the user's code."""
    cls = type(value)
    if cls is types.FunctionType:
        yield from (captured for _, _, captured in closure_of(value))
    elif issubclass(cls, type):
        yield from value.__mro__
        if _is_users(value):
            yield from vars(value).values()
    elif cls in (staticmethod, classmethod, types.MethodType):
        yield value.__func__
    elif cls is property:
        yield value.fget
    elif cls is functools.partial:
        yield value.func
    else:
        yield cls
        yield from (member for _, _, member in members(value, _MOST_MEMBERS))


def _is_users(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return cls.__module__ in MAIN or (isinstance(file, str) and owner_of(file) is Owner.USER)
