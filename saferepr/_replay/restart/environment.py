"""What a program knew at import: its arguments, path and folder, and its modules' digests."""

from __future__ import annotations

import hashlib
import os
import pathlib
import sys
import time
from typing import TypedDict

from saferepr._base.interrupts import ignoring, ours
from saferepr._base.places import Owner, RunningSources, owner_of
from saferepr._base.running_code import users_modules
from saferepr._base.state import session

MAIN = ("__main__", "__mp_main__")


class Environment(TypedDict):
    python: str
    argv: list[str]
    path: list[str]
    folder: str | None
    digests: dict[str, str | None]
    time: float


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def digest_of(file: str) -> str | None:
    try:
        return hashlib.sha256(pathlib.Path(file).read_bytes()).hexdigest()
    except ours(OSError):
        return None


def _digest_of_what_ran(file: str) -> str | None:
    if (source := session.part(RunningSources).of(file)) is None:
        return digest_of(file)
    return "" if source.data is None else hashlib.sha256(source.data).hexdigest()


def capture() -> Environment:
    """Leaves out the environment's variables, which hold secrets: fault files get passed around."""
    try:
        folder: str | None = os.getcwd()
    except ours(OSError):
        folder = None
    files = {str(module.__file__) for module in users_modules().values()}
    return {
        "python": python_version(),
        "argv": [str(argument) for argument in sys.argv],
        "path": [os.path.join(folder or "", entry) for entry in sys.path if isinstance(entry, str)],
        "folder": folder,
        "digests": {file: _digest_of_what_ran(file) for file in sorted(files)},
        "time": time.time(),
    }


def restore(environment: Environment) -> None:
    sys.argv[:] = environment["argv"]
    saved = [entry.rstrip(os.sep) or entry for entry in environment["path"]]
    users = [entry for entry in saved if owner_of(os.path.join(entry, "_.py")) is Owner.USER]
    # This Python's own packages come first: the saved ones may be built for another.
    libraries = saved if environment["python"] == python_version() else []
    sys.path[:] = dict.fromkeys([*users, *sys.path, *libraries])
    with ignoring(OSError):  # The file may come from another machine.
        os.chdir(environment.get("folder") or os.curdir)


def edited_files(environment: Environment) -> list[str]:
    digests = environment["digests"].items()
    return [file for file, digest in digests if digest_of(file) not in (digest, None)]
