"""The options that replayed code reads: plain-data globals of the user's modules.

A replay imports those modules anew, so it would miss what the program had set in them since.
"""

from __future__ import annotations

import functools
import pickle
import types
from collections.abc import Callable

from saferepr._base.hooking.imports import after_import
from saferepr._replay.faultfile.reach import Reach
from saferepr._replay.faultfile.trimming import Allowance, Trimmer
from saferepr._replay.restart.environment import MAIN
from saferepr._replay.restart.plain_data import is_plain


def capture_options(reach: Reach, allowance: Allowance) -> bytes:
    """The pickled options. One that is left out keeps the value that its module gives it."""
    trimmer = Trimmer(allowance)

    def is_kept(name: str, value: object) -> bool:
        if name.startswith("__") or not is_plain(value):
            return False
        # The trimmer does not look inside a namespace.
        if trimmer.trimmed(content := getattr(value, "__dict__", value)) is not content:
            return False
        pickled = pickle.dumps(value)
        return trimmer.secrets.hidden_in_bytes(pickled) == pickled

    options = {
        module: {name: value for name, value in values.items() if is_kept(name, value)}
        for module, values in reach.globals_read().items()
        if module not in MAIN
    }
    return pickle.dumps({module: values for module, values in options.items() if values})


def restore_options(options: bytes, keeps_its_own: Callable[[str, str], bool]) -> None:
    """Gives each module its options as soon as it has been imported, before its importers go on.

    `keeps_its_own` tells, by file and name, which values an edit has set since.
    """
    for name, values in pickle.loads(options).items():
        after_import(name, functools.partial(_set_options, values, keeps_its_own))


def _set_options(
    values: dict[str, object], keeps_its_own: Callable[[str, str], bool], module: types.ModuleType
) -> None:
    file = getattr(module, "__file__", None) or ""
    vars(module).update({n: v for n, v in values.items() if not keeps_its_own(file, n)})
