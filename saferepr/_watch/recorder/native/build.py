"""Compiles the native recorder for this torch and Python, into a cache, and loads it from there."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import torch

from saferepr._base.interrupts import ignoring, ours
from saferepr._base.storing.folders import cache_folder

_SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_NAME = "saferepr_recorder"

# One rank builds, and the others give way or wait. The library gets its name only once it is whole.
# A status of 128 or more means that a signal ended the compiler, and the next try may succeed.
_SCRIPT = """
exec 9>lock
flock {options} 9 && [ ! -e failure.log ] || exit
[ -e recorder.so ] && [ "$(sha256sum <recorder.so)" = "$(cat sha256)" ] && exit
rm -f recorder.so
if "$@" -o partial.so >output.log 2>&1; then
    sha256sum <partial.so >sha256 && sync partial.so sha256 && mv partial.so recorder.so
elif [ $? -lt 128 ]; then mv output.log failure.log
fi
"""
# The shell is orphaned at once, so that the program never has a child to wait for.
_IN_BACKGROUND = f"({_SCRIPT.format(options='-n')}) &"
_IN_FOREGROUND = _SCRIPT.format(options="")


class UnavailableError(Exception):
    """The native recorder cannot be had. The message is the reason, for the user."""


class Build:
    def __init__(self) -> None:
        if sys.platform != "linux":
            raise UnavailableError("it is for Linux only")
        self._folder = cache_folder() / f"recorder-{_fingerprint()}"
        self._library, self._failure = self._folder / "recorder.so", self._folder / "failure.log"

    def load(self) -> ModuleType:
        if self._failure.exists():
            raise UnavailableError(f"its build failed, as {self._failure} tells")
        if not self._is_whole():
            _compiler()
            state = "is damaged" if self._library.exists() else "has not been made yet"
            raise UnavailableError(f"its build {state}; `saferepr doctor` builds it")
        spec = importlib.util.spec_from_file_location(_NAME, self._library)
        assert spec and spec.loader
        try:
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        except ours(ImportError) as error:
            self._failure.write_text(f"{error}\n", encoding="utf-8")
            raise UnavailableError(f"it could not be loaded: {error}") from None
        return module

    def _is_whole(self) -> bool:
        """Whether the library is as it was built. Loading a damaged one can crash the process."""
        with ignoring(OSError):
            digest = hashlib.sha256(self._library.read_bytes()).hexdigest()
            return (self._folder / "sha256").read_bytes() == f"{digest}  -\n".encode()
        return False

    def run(self, in_background: bool) -> None:
        """Build it unless it is whole. Only in the foreground is a failed build tried again."""
        if self._failure.exists() and not in_background:
            self._library.unlink(missing_ok=True)
            self._failure.unlink(missing_ok=True)
        if self._failure.exists() or self._is_whole():
            return
        source = str(_SOURCES / "recorder.cpp")
        command = [*_compiler(), *compiler_flags(), source, *_linker_flags()]
        script = [_IN_BACKGROUND, "sh", "nice", "-n19"] if in_background else [_IN_FOREGROUND, "sh"]
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        subprocess.run(
            ["/bin/sh", "-c", *script, *command],
            cwd=self._folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=in_background,
            check=False,
        )


def _fingerprint() -> str:
    """A digest of all that a build depends on, so that a stale one is never found."""
    torchs = (_TORCH / "lib" / "libtorch_cpu.so").stat()
    facts = sys.version, torch.__version__, torchs.st_size, torch.version.git_version
    digest = hashlib.sha256(ascii([*facts, os.environ.get("CXXFLAGS", "")]).encode())
    for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _compiler() -> list[str]:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    for program in (compiler[0], "flock", "nice", "sha256sum"):
        if not shutil.which(program):
            raise UnavailableError(f"building it needs the program {program}, which is missing")
    for header in (Path(sysconfig.get_path("include"), "Python.h"), _TORCH / "include" / "ATen"):
        if not header.exists():
            raise UnavailableError(f"it needs headers that are missing: {header}")
    return compiler


def compiler_flags() -> list[str]:
    folders = (
        _TORCH / "include",
        _TORCH / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    )
    return [
        *("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{folder}" for folder in folders),
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]


def _linker_flags() -> list[str]:
    return ["-shared", f"-L{_TORCH / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"]
