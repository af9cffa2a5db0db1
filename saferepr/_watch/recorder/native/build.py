"""Compiles the native recorder for this torch and Python, into a cache, and loads it from there."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from types import ModuleType

import torch

from saferepr._base.interrupts import ignoring, ours
from saferepr._base.storing.folders import cache_folder

_SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_NAME = "saferepr_recorder"

# One rank builds, and the others give way or wait. The library gets its name only once it is whole.
# A status of 128 or more means that a signal ended the compiler, which need not happen again.
_SCRIPT = """
failure=$1; shift
exec 9>lock
flock -E 75 {options} 9 2>lock.log || {{ [ $? = 75 ] || mv lock.log "$failure"; exit; }}
[ -e recorder.so ] && [ "$(sha256sum <recorder.so)" = "$(cat sha256)" ] && exit
rm -f recorder.so
if "$@" -o partial.so >output.log 2>&1; then
    sha256sum <partial.so >sha256 && sync partial.so sha256 && mv partial.so recorder.so
elif status=$?; [ $status -lt 128 ]; then
    echo "This command ended with status $status: $*" >>output.log && mv output.log "$failure"
fi
"""
# The shell is orphaned at once, so that the program never has a child to wait for.
_IN_BACKGROUND = f"({_SCRIPT.format(options='-n')}) &"
_IN_FOREGROUND = _SCRIPT.format(options="")

# A compiler that rejects the source or a flag will do so again. A full disk or memory passes.
_LASTING = re.compile(r":\d+: error: |error: unrecognized|could not be loaded")
_SECONDS_REMEMBERED = 24 * 3600
_THEN = "once that is mended, `saferepr doctor` builds it"


class UnavailableError(Exception):
    """The native recorder cannot be had. The message has the reason and the remedy."""


class NotBuiltError(UnavailableError):
    """There is no whole build, and nothing is known to stand in the way of one."""


class Build:
    def __init__(self) -> None:
        if sys.platform != "linux":
            raise UnavailableError('it is for Linux only; the mode "render" costs nothing')
        self._folder = cache_folder() / f"recorder-{_fingerprint()}"
        # The nodes of a cluster share a home folder, but need not have the same tools.
        self._failure = self._folder / f"failure-on-{platform.node()}.log"
        self._library = self._folder / "recorder.so"

    def load(self) -> ModuleType:
        if not self._is_whole():
            _compiler()
            if self._failure.exists():
                then = _THEN if self._has_failed_for_good() else "saferepr will try again"
                raise UnavailableError(f"its build failed, as {self._failure} tells; {then}")
            state = "is damaged" if self._library.exists() else "has not been made yet"
            raise NotBuiltError(f"its build {state}; `saferepr doctor` builds it")
        spec = importlib.util.spec_from_file_location(_NAME, self._library)
        assert spec and spec.loader
        try:
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        except ours(ImportError) as error:
            self._failure.write_text(f"it could not be loaded: {error}\n", encoding="utf-8")
            raise UnavailableError(f"it could not be loaded: {error}; {_THEN}") from None
        with ignoring(OSError):
            self._failure.unlink()
        return module

    def _has_failed_for_good(self) -> bool:
        with ignoring(OSError):
            is_recent = time.time() - self._failure.stat().st_mtime < _SECONDS_REMEMBERED
            log = self._failure.read_text(encoding="utf-8", errors="replace")
            return is_recent and bool(_LASTING.search(log))
        return False

    def _is_whole(self) -> bool:
        """Whether the library is as it was built. Loading a damaged one can crash the process."""
        with ignoring(OSError):
            digest = hashlib.sha256(self._library.read_bytes()).hexdigest()
            return (self._folder / "sha256").read_bytes() == f"{digest}  -\n".encode()
        return False

    def run(self, in_background: bool) -> None:
        """Build it unless it is whole. Only the foreground overrules a lasting failure."""
        if self._failure.exists() and not in_background:
            self._library.unlink(missing_ok=True)
        elif self._is_whole() or self._has_failed_for_good():
            return
        source = str(_SOURCES / "recorder.cpp")
        command = [*_compiler(), *compiler_flags(), source, *_linker_flags()]
        script = [_IN_BACKGROUND if in_background else _IN_FOREGROUND, "sh", self._failure.name]
        script += ["nice", "-n19"] if in_background else []
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._failure.unlink(missing_ok=True)
        subprocess.run(
            ["/bin/sh", "-c", *script, *command],
            cwd=self._folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=in_background,
            check=False,
        )


@functools.cache
def _digest_of_sources() -> str:
    sources = sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")])
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _fingerprint() -> str:
    """A digest of all that a build depends on, so that a stale one is never found."""
    torchs = (_TORCH / "lib" / "libtorch_cpu.so").stat()
    facts = sys.version, torch.__version__, torchs.st_size, torch.version.git_version
    system = platform.machine(), platform.libc_ver()
    flags = os.environ.get("CXXFLAGS", "")
    return hashlib.sha256(
        ascii([*facts, *system, flags, _digest_of_sources()]).encode()
    ).hexdigest()[:16]


def _compiler() -> list[str]:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    for program in (compiler[0], "flock", "nice", "sha256sum"):
        if not shutil.which(program):
            raise UnavailableError(
                f"building it needs the program {program}, which is missing; {_THEN}"
            )
    for header in (Path(sysconfig.get_path("include"), "Python.h"), _TORCH / "include" / "ATen"):
        if not header.exists():
            raise UnavailableError(f"it needs headers that are missing: {header}; {_THEN}")
    # The build runs in its own folder, where a relative path would mean something else.
    return [os.path.abspath(shutil.which(compiler[0]) or compiler[0]), *compiler[1:]]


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
