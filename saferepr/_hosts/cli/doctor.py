"""`saferepr doctor`: what works here, in a form that is fit for a bug report."""

from __future__ import annotations

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import saferepr
from saferepr._base.contain import Failures, logged_failures
from saferepr._base.places import PACKAGE
from saferepr._base.state import session
from saferepr._base.text import one_line, say, stderr_is_terminal

_SECONDS = 780
_PACKAGES = ("torch", "debugpy", "pydevd-pycharm", "ipykernel", "pytest")
_VARIABLES = (
    *("SAFEREPR", "SAFEREPR_RECORDER", "CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING"),
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
)
# For each check: what the user loses if it fails, and what to do.
_LOSSES = {
    "debuggers": (
        "debuggers do not load saferepr by themselves",
        "unset SAFEREPR=off, reinstall saferepr with pip, or use the editor's plugin",
    ),
    "torch": ("everything", "install torch in this environment"),
    "internals": (
        "those features, and no other",
        "upgrade saferepr, or report this output as a bug",
    ),
    "records": ("the report cannot name the record", "report this output as a bug"),
    "checkpoint": ("a fault leaves no usable checkpoint", "use guard mode, or save your own often"),
    "compiled": (
        "a fault in compiled code has no line or value",
        "run the failing code with TORCHDYNAMO_DISABLE=1, and report this output as a bug",
    ),
    "marks": (
        "watch mode cannot name the culprit",
        "use `saferepr run --mode guard`, which checks operands before the launch",
    ),
    "rescue": (
        "after a fault, tensors other than the culprit's operand are lost",
        "leave 700 MB free on the GPU, or use guard mode, which keeps the device alive",
    ),
    "replay": ("faults cannot be replayed on the CPU", "report this output as a bug"),
    "errors": ("the parts that failed are off", "report this output as a bug"),
}
_PROBED = ("torch", "internals", "marks", "rescue", "records", "replay", "checkpoint", "compiled")
_MARKER = "saferepr-doctor "


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _for_a_bug_report(text: str) -> str:
    return one_line(text, 300).replace(str(Path.home()), "~")


def _row(label: str, text: str) -> None:
    print(f"  {label:<15} {_for_a_bug_report(text)}", flush=True)


def _verdict(check: str, passed: bool | None, detail: str) -> bool:
    _row(check, f"{({True: 'ok', False: 'FAILED', None: 'not tested'})[passed]}: {detail}")
    if passed is False:
        _row("", f"you lose: {_LOSSES[check][0]}")
        _row("", f"what to do: {_LOSSES[check][1]}")
    return passed is not False


def _debugger_hook() -> tuple[bool, str]:
    if os.environ.get("SAFEREPR", "").lower() == "off":
        return False, "SAFEREPR=off"
    plugin = Path("pydevd_plugins", "extensions", "pydevd_plugin_saferepr.py")
    found = any((entry / plugin).is_file() for entry in map(Path, sys.path))
    return found, f"the plugin for debugpy and pydevd is {'' if found else 'not '}on sys.path"


def doctor(probe: bool) -> int:
    if probe:
        return _probe()
    print("Versions")
    _row("saferepr", saferepr.__version__)
    _row("python", f"{platform.python_version()} on {platform.platform()}")
    for package in _PACKAGES:
        _row(package, _version(package))
    for name in filter(os.environ.__contains__, _VARIABLES):
        _row("environment", f"{name}={os.environ[name]}")
    if stderr_is_terminal():
        say("  (The checks are running. The first time, they may take a few minutes.)")
    found, ending = _run_probe()
    for fact in filter(found.__contains__, ("device", "recorder")):
        _row(fact, found[fact][1])
    print("Checks")
    passed, has_ended = [_verdict("debuggers", *_debugger_hook())], False
    for check in _PROBED:
        # The first that has no answer is where the probe ended.
        unanswered = (None, "an earlier check failed") if has_ended else (False, ending)
        has_ended |= check not in found
        passed.append(_verdict(check, *found.get(check, unanswered)))
    if "errors" in found:
        passed.append(_verdict("errors", *found["errors"]))
    if failures := logged_failures():
        print("Errors that saferepr kept from your programs, the latest last")
        for failure in failures:
            print(f"  {_for_a_bug_report(failure)}")
    return int(not all(passed))


def _run_probe() -> tuple[dict[str, tuple[bool | None, str]], str]:
    command = [sys.executable, os.path.join(PACKAGE, "__main__.py"), "doctor", "--probe"]
    try:
        done = subprocess.run(
            command, capture_output=True, timeout=_SECONDS, stdin=subprocess.DEVNULL
        )
        output, errors = done.stdout, done.stderr.decode(errors="replace").strip().splitlines()
        ending = errors[-1] if errors else f"the probe ended with status {done.returncode}"
    except subprocess.TimeoutExpired as expired:
        output, ending = expired.stdout or b"", f"no answer in {_SECONDS} seconds"
    lines = output.decode(errors="replace").splitlines()
    answers = [json.loads(line.removeprefix(_MARKER)) for line in lines if line.startswith(_MARKER)]
    return {check: (passed, detail) for check, passed, detail in answers}, ending


def _answer(check: str, passed: bool | None, detail: str) -> None:
    print(_MARKER + json.dumps([check, passed, detail]), flush=True)


def _probe() -> int:
    """Make the checks. This runs in a subprocess, since it kills its own CUDA context."""
    from saferepr._hosts.cli.probe import run_checks

    run_checks(_answer)
    if failures := session.part(Failures).by_part:
        _answer("errors", False, f"saferepr failed in {', '.join(failures)}")
    return 0
