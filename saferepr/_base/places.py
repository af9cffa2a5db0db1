"""Locations in source code, and whose code they are."""

from __future__ import annotations

import dis
import functools
import glob
import importlib.util
import itertools
import linecache
import os
import pathlib
import re
import sys
import sysconfig
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any, TypedDict

from saferepr._base.interrupts import ignoring, ours
from saferepr._base.state import session

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
LOADED_AT = time.time()  # A source file that is newer may not be what is running.

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_COMMANDS = sysconfig.get_path("scripts")
_INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]")
_LAUNCHERS = (
    *(os.path.join(_STANDARD_LIBRARY, name) for name in ("bdb.py", "pdb.py")),
    os.path.join(PACKAGE, "_hosts", "cli", "main.py"),
)
_RUNPY = ("<frozen runpy>", os.path.join(_STANDARD_LIBRARY, "runpy.py"))
_PART_OF_PYDEVD = re.compile(r"_?pydev(d|_|console)")
# Inductor names its files by a hash, and FX compiles from text.
_GENERATED = re.compile(r"^<(frozen|eval_with_key)|[\\/]\w\w[\\/]c[a-z2-7]{51}\.py$")
_WRITTEN_BY_PYG = re.compile(r"_(propagate|edge_updater)(_\w{8})?\.py$")

_GRAPH = "__compiled_fn"


class Cells:
    """The names under which a user knows the files of a notebook's cells."""

    def __init__(self) -> None:
        self._look_up: Callable[[str], str | None] = lambda file: None

    def learn_from(self, look_up: Callable[[str], str | None]) -> None:
        self._look_up = look_up

    def name_of(self, file: str) -> str | None:
        return self._look_up(file)


def notebooks_shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def cell_name(file: str) -> str | None:
    return session.part(Cells).name_of(file)


@dataclass(frozen=True)
class RunningSource:
    """The file from which a module was loaded. `data` is None if that had already been edited."""

    module: str
    spec: weakref.ref[object] | None  # A module that is loaded again gets a new one.
    data: bytes | None

    @classmethod
    def of(cls, module: str, data: bytes | None) -> RunningSource:
        spec = _spec_of(module)
        return cls(module, None if spec is None else weakref.ref(spec), data)

    @functools.cached_property
    def lines(self) -> list[str]:
        with ignoring(SyntaxError, ValueError):
            text = importlib.util.decode_source(self.data or b"")
            return [f"{line}\n" for line in text.removesuffix("\n").split("\n")] if text else []
        return []


class RunningSources(dict[str, RunningSource]):
    """The sources that `running_code.remember_sources` has read, by path."""

    def of(self, file: str) -> RunningSource | None:
        if (source := self.get(file)) is None:
            return None
        module = sys.modules.get(source.module)
        is_loaded = type(module) is ModuleType and vars(module).get("__file__") == file
        if is_loaded and (source.spec and source.spec()) is not _spec_of(source.module):
            return None
        return source


def _spec_of(name: str) -> object:
    module = sys.modules.get(name)
    spec = vars(module).get("__spec__") if type(module) is ModuleType else None
    return spec if type(spec) is ModuleSpec else None


def lines_of(file: str) -> list[str]:
    """The lines that the program is running, which need not be those on the disk."""
    source = session.part(RunningSources).of(file)
    return source.lines if source else linecache.getlines(file)


class Place(TypedDict):
    """A location as JSON has it."""

    file: str
    line: int
    function: str


class Owner(Enum):
    USER = auto()
    LIBRARY = auto()
    TORCH = auto()  # Triton counts as part of it.
    SAFEREPR = auto()
    LAUNCHER = auto()  # Nothing outward of it belongs to the program.


def _within(file: str, folder: str) -> bool:
    return os.path.normcase(file).startswith(os.path.normcase(os.path.join(folder, "")))


def _folders_of(package: str) -> Sequence[str]:
    return [*map(os.path.normpath, getattr(sys.modules.get(package), "__path__", ()))]


def _is_a_debuggers(file: str) -> bool:
    """Whether `file` lies within the loaded debugger. Its name alone could be a user's too."""
    # PyCharm's has no folder of its own: its parts lie side by side, perhaps in site-packages.
    homes = [os.path.dirname(folder) for folder in _folders_of("_pydevd_bundle")]
    return any(_within(file, folder) for folder in _folders_of("debugpy")) or any(
        _within(file, home) and _PART_OF_PYDEVD.match(file, len(home) + 1) for home in homes
    )


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """The Python files that pip has put in `folder`, by their paths within it."""
    files: set[str] = set()
    # An `.egg-info` is left out on purpose: it lists a project's own sources.
    for info in glob.glob(os.path.join(glob.escape(folder), "*.dist-info")):
        with ignoring(Exception):  # The record may be damaged in any way.
            from importlib import metadata  # It is slow to import, and seldom needed.

            files.update(map(os.path.normpath, metadata.Distribution.at(info).files or ()))
    return frozenset(name for name in files if name.endswith(".py"))


def _is_in_a_target_folder(file: str) -> bool:
    """Whether pip installed `file`. Its `--target` may be any folder, even the project's own."""
    folders = map(str, pathlib.PurePath(file).parents)
    return any(file[len(f) + 1 :] in _installed_in(f) for f in folders)


def _is_generated(file: str) -> bool:
    if os.path.dirname(file) == _COMMANDS and not file.endswith(".py"):
        return True  # pip writes such a starter for each command, such as `pytest`.
    if _WRITTEN_BY_PYG.search(file):
        return "class CollectArgs(NamedTuple):\n" in linecache.getlines(file)
    return bool(_GENERATED.search(file))


@functools.lru_cache(maxsize=4096)
def owner_of(file: str) -> Owner:
    if file in _LAUNCHERS or _is_a_debuggers(os.path.normpath(file)):
        return Owner.LAUNCHER
    if _within(file, PACKAGE) or file in _RUNPY:
        return Owner.SAFEREPR
    if any(_within(file, folder) for folder in (*_folders_of("torch"), *_folders_of("triton"))):
        return Owner.TORCH
    if _INSTALLED.search(file) or _within(file, _STANDARD_LIBRARY) or _is_generated(file):
        return Owner.LIBRARY
    return Owner.LIBRARY if _is_in_a_target_folder(os.path.normpath(file)) else Owner.USER


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    function: str
    # The expression's byte offsets in its line. One that goes on below has no end.
    columns: tuple[int, int | None] | None = field(default=None, compare=False)
    # A function that Dynamo rewrote is running its graph: the line is only where that begins.
    in_graph: bool = field(default=False, compare=False)
    # The expression's last line, and its byte offset there.
    end: tuple[int, int] | None = field(default=None, compare=False)

    @classmethod
    def at(cls, code: CodeType, offset: int) -> Location:
        """The location of the instruction at `offset`, which is a frame's `f_lasti`."""
        lines = (line for start, end, line in code.co_lines() if start <= offset < end)
        line, columns, stop = next(lines, None) or code.co_firstlineno, None, None
        if sys.version_info >= (3, 11) and offset >= 0:
            _, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
            if start is not None:
                columns = start, end if last == line else None
                stop = (last, end) if last and end is not None else None
        return cls(code.co_filename, line, code.co_name, columns, _is_in_graph(code, offset), stop)

    @classmethod
    def of(cls, at: Place) -> Location:
        return cls(at["file"], at["line"], at["function"])

    def to_dict(self) -> Place:
        file = os.path.abspath(self.file) if os.path.exists(self.file) else self.file
        return {"file": file, "line": self.line, "function": self.function}

    @property
    def is_users(self) -> bool:
        return owner_of(self.file) is Owner.USER and not self.in_graph

    @property
    def text(self) -> str:
        return "".join(lines_of(self.file)[max(0, self.line - 1) : self.line]).rstrip()

    @property
    def short(self) -> str:
        if cell := cell_name(self.file):
            return f"{cell}, line {self.line}"
        return f"{short_path(self.file)}:{self.line}"

    def __str__(self) -> str:
        return f"{self.short} in {self.function}"


def has_graph(code: CodeType) -> bool:
    return any(name.startswith(_GRAPH) for name in code.co_names)


def _is_in_graph(code: CodeType, offset: int) -> bool:
    """Whether `offset` lies between Dynamo's loading of a graph and its storing of the result."""
    inside = False
    if has_graph(code):
        for step in itertools.takewhile(lambda at: at.offset < offset, dis.get_instructions(code)):
            name = step.argval if isinstance(step.argval, str) else ""
            inside = name.startswith(_GRAPH) or (inside and not name.startswith("graph_out"))
    return inside


def short_path(file: str) -> str:
    """A path that is short, yet still a link in a terminal where it can be."""
    if installed := _INSTALLED.search(file):
        return file[installed.end() :]
    try:
        return os.path.relpath(file) if _within(file, os.getcwd()) else file
    except ours(OSError):  # The working folder is gone.
        return file


def users_location(stack: Sequence[Location]) -> Location | None:
    """The innermost location outside site-packages, else the innermost."""
    return next((at for at in reversed(stack) if at.is_users), stack[-1] if stack else None)
