"""Reads a running function's variables without changing anything.

Before Python 3.13, `f_locals` leaves a dictionary on the frame that keeps deleted tensors alive,
and clearing it can erase variables under a debugger. So there the frame's slots are read in place.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Collection
from types import CellType, CodeType, FrameType
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
_DATA_POINTER = 3 * _WORD  # PyFrameObject.f_frame, in 3.11 and 3.12
_SLOTS = FrameType.__basicsize__ - _WORD if sys.version_info < (3, 11) else 9 * _WORD
_word_at = ctypes.c_void_p.from_address


def _first_slot(frame: FrameType) -> int:
    if sys.version_info < (3, 11):
        return id(frame) + _SLOTS
    return (_word_at(id(frame) + _DATA_POINTER).value or 0) + _SLOTS


def _layout_is_known(first: object, second: object) -> bool:
    """Compares addresses only, so a wrong guess does no harm."""
    if sys.implementation.name != "cpython" or (_WORD, object.__basicsize__) != (8, 16):
        return False
    found = (ctypes.c_void_p * 2).from_address(_first_slot(sys._getframe()))
    return found[:] == [id(first), id(second)]


_HAS_PROXY = sys.version_info >= (3, 13)
_READS_SLOTS = not _HAS_PROXY and _layout_is_known(object(), object())


class Slots:
    """Reads the variables of one function, or `only` those."""

    def __init__(self, code: CodeType, only: Collection[str] | None = None) -> None:
        names = [*code.co_varnames, *code.co_cellvars]
        if sys.version_info >= (3, 11):  # an argument that is a cell has one slot, not two
            names = list(dict.fromkeys(names))
        names += code.co_freevars
        cells = {*code.co_cellvars, *code.co_freevars}
        self._slots = [(i, n) for i, n in enumerate(names) if only is None or n in only]
        self._cells = [name for name in cells if only is None or name in only]
        self._addresses = (ctypes.c_void_p * len(names)).from_address
        self._objects = (ctypes.py_object * len(names)).from_address

    def read(self, frame: FrameType) -> dict[str, Any]:
        """`frame` must be on a stack: this thread's, or that of one that waits for it."""
        if _HAS_PROXY:
            proxy = frame.f_locals
            return {name: proxy[name] for _, name in self._slots if name in proxy}
        if not _READS_SLOTS:
            return {}
        first = _first_slot(frame)
        bound, objects = self._addresses(first)[:], self._objects(first)
        variables = {name: objects[index] for index, name in self._slots if bound[index]}
        for name in self._cells:
            if type(cell := variables.get(name)) is CellType:
                try:
                    variables[name] = cell.cell_contents
                except ValueError:
                    del variables[name]
        return variables
