"""Finds the line that a graph's text quotes.

Inductor's cache goes by what a graph computes. So the text may name the file and the line of an
earlier run, which was another script, or this one before an edit.
"""

from __future__ import annotations

import functools
import linecache
import os
import sys
from collections.abc import Collection
from dataclasses import dataclass
from types import ModuleType

from saferepr._base.places import Location, Owner, cell_name, owner_of
from saferepr._base.walking import attributes_of, is_a


@dataclass(frozen=True, eq=False)
class Quote:
    cited: Location
    text: str
    running_files: Collection[str]  # These were on the stack, and need not belong to a module.

    @functools.cached_property
    def place(self) -> Location | None:
        """Where this program has the quoted line, or None if that is not certain."""
        cited, files = self.cited, {*self.running_files, *_files_of_modules()}
        if cited.file in files or cell_name(cited.file):
            if cited.text.strip() == self.text:
                return cited
            files = {cited.file}
        name = os.path.basename(cited.file)
        found = [
            Location(file, number, cited.function)
            for file in files
            if os.path.basename(file) == name or owner_of(file) is Owner.USER
            for number, line in enumerate(linecache.getlines(file), 1)
            if line.strip() == self.text
        ]
        return found[0] if len(found) == 1 else None


def _files_of_modules() -> set[str]:
    modules = [each for each in list(sys.modules.values()) if is_a(each, ModuleType)]
    files = (attributes_of(module).get("__file__") for module in modules)
    return {file for file in files if type(file) is str}
