"""Remembers the user's files as the program is running them, whatever is saved over them later."""

from __future__ import annotations

import importlib.machinery
import os
import sys
import types
import warnings
from collections.abc import Iterator

from saferepr._base import places
from saferepr._base.contain import contained
from saferepr._base.interrupts import ignoring, ours
from saferepr._base.places import Owner, RunningSource, RunningSources, owner_of
from saferepr._base.state import session

_LARGEST_FILE = 1 << 20
_MOST_BYTES = 16 << 20


def users_modules() -> dict[str, types.ModuleType]:
    return {
        name: module
        for name, module in list(sys.modules.items())
        if type(module) is types.ModuleType
        and type(file := vars(module).get("__file__")) is str
        and file.endswith(".py")
        and os.path.isabs(file)
        and owner_of(file) is Owner.USER
    }


def codes_in(code: types.CodeType) -> list[types.CodeType]:
    """`code`, and that of everything which it defines."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [code, *(each for constant in inner for each in codes_in(constant))]


@contained("reading your source files")
def remember_sources() -> None:
    """Reads the user's modules that have not been read yet, before they can be edited."""
    known = session.part(RunningSources)
    room = _MOST_BYTES - sum(len(source.data or b"") for source in known.values())
    for name, module in users_modules().items():
        if known.of(file := vars(module)["__file__"]) is None and _tells_of_reloads(module):
            with ignoring(OSError), open(file, "rb") as source:
                if (status := os.fstat(source.fileno())).st_size <= min(room, _LARGEST_FILE):
                    data, room = source.read(), room - status.st_size
                    is_running = status.st_mtime < places.LOADED_AT or _defines(data, module)
                    known[file] = RunningSource.of(name, data if is_running else None)


def _tells_of_reloads(module: types.ModuleType) -> bool:
    """Whether a second run of the file would be noticed. One by IPython's `%run` would not."""
    if vars(module).get("__spec__") is not None:
        return True
    return os.path.basename(vars(module)["__file__"]) in map(os.path.basename, sys.orig_argv)


def _defines(data: bytes, module: types.ModuleType) -> bool:
    """Whether this source gives the code that the module's functions have."""
    namespace = vars(module)
    if type(namespace.get("__loader__")) is not importlib.machinery.SourceFileLoader:
        return True  # Another loader, such as pytest's, may have rewritten the code.
    file = namespace["__file__"]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The user saw its warnings when Python compiled it.
            compiled = set(codes_in(compile(data, file, "exec", dont_inherit=True)))
    except ours(SyntaxError, ValueError, RecursionError):
        return False
    return all(code in compiled for code in _running_in(namespace) if code.co_filename == file)


def _running_in(namespace: dict[str, object]) -> Iterator[types.CodeType]:
    """The code of a module's functions, and of its classes' methods."""
    values = list(namespace.values())
    classes = [value for value in values if issubclass(type(value), type)]
    values += [v for cls in classes for v in vars(type)["__dict__"].__get__(cls).values()]
    return (value.__code__ for value in values if type(value) is types.FunctionType)
