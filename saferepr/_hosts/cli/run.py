"""`saferepr run`: runs a program as Python would, with no frame of ours in its traceback."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import runpy
import shutil
import subprocess
import sys
import types
import zipfile
from dataclasses import replace

from saferepr._base.errors import SafereprError
from saferepr._base.state import session
from saferepr._base.storing.destinations import writable_path
from saferepr._hosts.session import every_process, installation


def start_watching(mode: str | None, save: str | None, checkpoint: str | None) -> None:
    if save is not None:
        session.settings = replace(session.settings, save_as=writable_path(save, "--save"))
    installation.install(mode, None, None, checkpoint=checkpoint)
    every_process.pass_on(mode)


def run(script: str | None, module: str | None, arguments: list[str]) -> int:
    if not (name := module or script):
        raise SafereprError("run needs a script, or -m and a module")
    if module or os.path.exists(name):
        return _run_program(name, arguments, bool(module))
    if (command := shutil.which(name)) is None:
        raise SafereprError(f"{name} does not exist")
    if os.name == "nt":  # There a process cannot become another.
        return subprocess.call([command, *arguments])
    try:
        os.execv(command, [name, *arguments])
    except OSError as error:
        raise SafereprError(f"{name} cannot be run: {error.strerror}") from None


def _run_program(name: str, arguments: list[str], is_module: bool) -> int:
    main = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.modules["__saferepr_main__"], sys.modules["__main__"] = sys.modules["__main__"], main
    sys.argv[:] = [name, *arguments]
    try:
        if is_module:
            _put_first_on_path(os.getcwd())
            runpy._run_module_as_main(name)  # type: ignore[attr-defined]
        elif os.path.isdir(name) or zipfile.is_zipfile(name):
            _put_first_on_path(os.path.abspath(name))
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        else:
            _put_first_on_path(os.path.dirname(os.path.realpath(name)))
            main.__file__ = file = os.path.abspath(name)
            main.__loader__ = loader = importlib.machinery.SourceFileLoader("__main__", file)
            exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(main))
    except SystemExit as error:
        sys.last_value = error  # The exit hook looks in it for the error that a handler hid.
        raise
    except BaseException as error:
        traceback = error.__traceback__.tb_next if error.__traceback__ else None
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, traceback
        error.__traceback__ = traceback
    else:
        return 0
    assert sys.last_type and sys.last_value
    sys.excepthook(sys.last_type, sys.last_value, sys.last_traceback)
    if isinstance(sys.last_value, KeyboardInterrupt):
        sys.excepthook = lambda *_: None  # It has been printed; Python now ends by the signal.
        raise KeyboardInterrupt
    return 1


def _put_first_on_path(folder: str) -> None:
    """In place of the folder that Python put there for saferepr's own command."""
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = folder
