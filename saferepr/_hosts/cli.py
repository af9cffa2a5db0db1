"""The command line."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import saferepr
from saferepr._errors import SafereprError
from saferepr._state import MODES, session
from saferepr._text import say

_RUN_OPTIONS_WITH_VALUES = ("--mode", "--save")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="saferepr",
        description="After a CUDA device-side assert: see every tensor, find the culprit, "
        "replay on the CPU.",
        epilog="Start with `saferepr demo`, then `saferepr run train.py`.",
    )
    parser.add_argument("--version", action="version", version=f"saferepr {saferepr.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, text: str, usage: str | None = None) -> argparse.ArgumentParser:
        description = f"{text[0].upper()}{text[1:]}."
        return commands.add_parser(
            name, help=text, description=description, usage=usage, allow_abbrev=False
        )

    run = command(
        "run",
        "run a program, and report its fault under the traceback",
        "saferepr run [--mode MODE] [--save FILE] (SCRIPT | -m MODULE) [ARGS...]",
    )
    run.add_argument(
        "--mode",
        choices=MODES,
        help="watch (the default) names the culprit after a fault; guard raises before the launch, "
        "at the cost of synchronising; render only shows dead tensors safely",
    )
    run.add_argument("--save", metavar="FILE", type=Path, help="where to write the fault file")
    run.add_argument("-m", dest="module", metavar="MODULE", help="run a module, as python -m does")
    run.add_argument(
        "script", metavar="SCRIPT", nargs="?", help="all that follows is the program's"
    )
    show = command("show", "print a fault file's report and variables, running none of its code")
    replay = command(
        "replay", "run a fault file's code on the CPU; exits 0 if it reproduces the fault"
    )
    for each in (show, replay):
        each.add_argument("file", metavar="FILE", help="a .fault file")
        each.add_argument("--json", action="store_true", help="print JSON alone")
    replay.add_argument("--pdb", action="store_true", help="stop at the culprit in pdb")
    replay.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    command("demo", "tell the whole story, on a simulated device if there is no GPU")
    doctor = command("doctor", "check what works here, with a real fault in a subprocess")
    doctor.add_argument("--probe", action="store_true", help=argparse.SUPPRESS)
    explain = command("explain", "explain the log of a run that had no saferepr")
    explain.add_argument("log", metavar="LOG", nargs="?", help="a file; by default standard input")
    return parser


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """saferepr's own words, and those of the program that `run` starts."""
    at = 1
    while words[:1] == ["run"] and at < len(words):
        word = words[at]
        at += 2 if word in (*_RUN_OPTIONS_WITH_VALUES, "-m", "--") else 1
        if word == "--" or word.startswith("-m") or not word.startswith("-"):
            return words[:at], words[at:]
    return words, []


def main() -> int:
    own, program_arguments = _split(sys.argv[1:])
    options = _parser().parse_args(own)
    try:
        if options.command == "run":
            return _run(options, program_arguments)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        return _tool(options)
    except SafereprError as error:
        say(f"saferepr: {error}")
        if options.command == "replay" and "pydevd" in sys.modules:
            os._exit(2)  # a debugger would stop on the SystemExit
        return 2


def _run(options: argparse.Namespace, arguments: list[str]) -> int:
    from saferepr._hosts.runner import run_program

    if not (options.script or options.module):
        raise SafereprError("run needs a script, or -m and a module")
    if options.save:
        path = options.save.expanduser().absolute()
        if path.is_dir() or not path.parent.is_dir():  # better now than after hours of training
            cause = "it is a folder" if path.is_dir() else "its folder does not exist"
            raise SafereprError(f"{options.save} cannot be written: {cause}")
        session.settings = replace(session.settings, save_as=path)
    saferepr.install(options.mode)
    return run_program(options.module or options.script, arguments, bool(options.module))


def _tool(options: argparse.Namespace) -> int:
    try:
        if options.command == "demo":
            from saferepr._hosts.demo import demo

            return demo()
        if options.command == "doctor":
            from saferepr._hosts import doctor

            return doctor.probe() if options.probe else doctor.doctor()
        return {"show": _show, "replay": _replay, "explain": _explain}[options.command](options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _show(options: argparse.Namespace) -> int:
    from saferepr._hosts import show
    from saferepr._replay.fault_file import FaultFile

    manifest = FaultFile(options.file).manifest
    print(
        json.dumps(show.shown(manifest), indent=2) if options.json else show.text_of(manifest),
        flush=True,
    )
    return 0


def _replay(options: argparse.Namespace) -> int:
    from saferepr._hosts import debugger, replay_process
    from saferepr._replay.fault_file import FaultFile
    from saferepr._replay.result import Replay

    if options.json and options.pdb:
        raise SafereprError("--json and --pdb cannot be combined: both need standard output")
    file = FaultFile(options.file)
    if not options.into or options.into != file.path.parent:  # else a parent has just written it
        file.verify()
    if options.into or options.pdb or debugger.is_attached():
        replay_process.run(file, options.into, options.pdb, options.json)
    replay = Replay(file.path, Path(tempfile.mkdtemp(prefix="saferepr-"))).wait()
    print(json.dumps(replay.to_dict(), indent=2) if options.json else replay, flush=True)
    return int(replay.to_dict()["outcome"] != "reproduced")


def _explain(options: argparse.Namespace) -> int:
    from saferepr._diagnose.log import explain

    if options.log not in (None, "-"):
        try:
            with open(options.log, "rb") as log:
                text = explain(log)
        except OSError as error:
            raise SafereprError(f"{options.log} cannot be read: {error.strerror}") from None
    else:
        if sys.stdin.isatty():
            say("Paste the log, then press Ctrl-D (on Windows, Ctrl-Z and Enter).")
        text = explain(sys.stdin.buffer)
    print(text, flush=True)
    return 0
