"""The options that replayed code reads: plain-data globals of the user's modules.

A replay imports those modules anew, so it would miss what the program had set in them since.
"""

from __future__ import annotations

import functools
import pickle
import types

from saferepr._faultfile.reach import Reach
from saferepr._faultfile.trimming import Allowance, Trimmer
from saferepr._rewind.environment import MAIN, is_plain
from saferepr._secrets import Secrets
from saferepr._untraced import after_import


def capture_options(reach: Reach, allowance: Allowance) -> bytes:
    """One that is left out keeps the value that importing its module gives it."""
    secrets, trimmer = Secrets(), Trimmer(allowance)

    def is_kept(name: str, value: object) -> bool:
        if name.startswith("__") or not is_plain(value):
            return False
        # The trimmer does not look inside a namespace.
        if trimmer.trimmed(content := getattr(value, "__dict__", value)) is not content:
            return False
        pickled = pickle.dumps(value)
        return secrets.hidden_in_bytes(pickled) == pickled

    options = {
        module: {name: value for name, value in values.items() if is_kept(name, value)}
        for module, values in reach.globals_read().items()
        if module not in MAIN
    }
    return pickle.dumps({module: values for module, values in options.items() if values})


def restore_options(options: bytes) -> None:
    """Each module gets its own as soon as it has been imported, before its importers go on."""
    for name, values in pickle.loads(options).items():
        after_import(name, functools.partial(_set_options, values))


def _set_options(values: dict[str, object], module: types.ModuleType) -> None:
    vars(module).update(values)
