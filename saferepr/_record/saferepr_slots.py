"""Reads a running function's variables without changing anything.

Before Python 3.13, `f_locals` leaves a dictionary on the frame that keeps deleted tensors alive,
and clearing it can erase variables under a debugger. So there the frame's slots are read in place.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Collection
from types import CodeType, FrameType
from typing import Any


class _Unbound:
    """The value of a variable that has none."""


UNBOUND = _Unbound()

# Gives the values of a frame that is on a stack: this thread's, or that of one that waits for it.
Reader = Callable[[FrameType], list[Any]]

# All of memory as an array of words: item n lies at the address 8 * (n + 1).
_ALL = sys.maxsize // 16
_words = (ctypes.c_size_t * _ALL).from_address(8)
_objects = (ctypes.py_object * _ALL).from_address(8)

if sys.version_info < (3, 11):

    def _first_slot(frame: FrameType) -> int:
        return (id(frame) + FrameType.__basicsize__ >> 3) - 2

else:

    def _first_slot(frame: FrameType) -> int:
        """PyFrameObject.f_frame is the fourth word, and the slots begin at that struct's tenth."""
        return int(_words[(id(frame) >> 3) + 2] >> 3) + 8


def _layout_is_known(first: object, second: object) -> bool:
    """Compares addresses only, so a wrong guess does no harm."""
    if sys.implementation.name != "cpython" or object.__basicsize__ != 16:
        return False
    slot = _first_slot(sys._getframe())
    return _words[slot : slot + 2] == [id(first), id(second)]


_HAS_PROXY = sys.version_info >= (3, 13)
_READS_SLOTS = not _HAS_PROXY and _layout_is_known(object(), object())


def reader_of(code: CodeType, only: Collection[str] | None = None) -> tuple[list[str], Reader]:
    """The names of a function's variables, or `only` those, and their reader.

    A value may be UNBOUND, or the cell that holds it.
    """
    slots = [*code.co_varnames, *code.co_cellvars]
    if sys.version_info >= (3, 11):  # an argument that is a cell has one slot, not two
        slots = list(dict.fromkeys(slots))
    slots += code.co_freevars
    readable = _HAS_PROXY or _READS_SLOTS
    places = [n for n, name in enumerate(slots) if readable and (only is None or name in only)]
    names = [slots[place] for place in places]

    def read_slots(frame: FrameType) -> list[Any]:
        first = _first_slot(frame)
        return [_objects[first + n] if _words[first + n] else UNBOUND for n in places]

    return names, read_slots if _READS_SLOTS else reader_by_name(names)


def reader_by_name(names: list[str]) -> Reader:
    """For a module's frame, whose `f_locals` is its globals, and for any from Python 3.13 on."""
    absent = [UNBOUND] * len(names)
    return lambda frame: list(map(frame.f_locals.get, names, absent)) if names else []
