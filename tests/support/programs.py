"""Runs programs and saferepr's commands as a user would, in a test's own folder."""

import atexit
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import threading
import zipfile
from dataclasses import dataclass
from pathlib import Path

from saferepr._base.state import session
from saferepr._hosts.cli.main import main

HEADER = "import torch, saferepr\nimport torch.nn.functional as F\nfrom torch import nn\n"


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)


def line_marked(path, marker="CULPRIT"):
    lines = Path(path).read_text(encoding="utf-8").splitlines()
    [number] = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {marker}")]
    return number


def place(location):
    return Path(location["file"]).name, location["line"]


def marked(path, marker="CULPRIT"):
    return Path(path).name, line_marked(path, marker)


class Programs:
    def __init__(self, folder):
        self.folder, self.fault_file = folder, folder / "run.fault"

    def write(self, source, name="train.py", header=HEADER):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(header + textwrap.dedent(source), encoding="utf-8")
        return path

    def python(self, *arguments, stdin="", **env):
        """In a new interpreter, for what a fork cannot show."""
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            input=stdin,
            env=os.environ | env,
            capture_output=True,
            text=True,
            timeout=600,
        )
        return Done(done.returncode, done.stdout, done.stderr)

    def saferepr(self, *arguments, **env):
        """In a fork, which has torch already. The test itself must not have started CUDA."""
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            if not (child := os.fork()):
                _become_the_command([*map(str, arguments)], env, out, err)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            out.seek(0), err.seek(0)
            return Done(status, out.read(), err.read())

    def run(self, script, *arguments, mode="watch", **env):
        options = ["--mode", mode, "--save", self.fault_file]
        return self.saferepr("run", *options, script, *arguments, **env)

    def diagnosis(self):
        return self.saferepr("show", "--json", self.fault_file).json["diagnosis"]

    def diagnose(self, script, **options):
        done = self.run(script, **options)
        assert self.fault_file.exists(), done.err
        return self.diagnosis()

    def replay(self):
        """The result of a replay, which runs in a fork where that is as good as a new process."""
        if self._needs_new_process():
            done = self.saferepr("replay", "--json", self.fault_file)
        else:
            with tempfile.TemporaryDirectory(prefix="saferepr-") as into:
                done = self.saferepr("replay", "--json", "--into", into, self.fault_file)
        assert done.status == (done.json["outcome"] != "reproduced"), done.err
        return done.json

    def _needs_new_process(self):
        with zipfile.ZipFile(self.fault_file) as archive:
            starts = json.loads(archive.read("manifest.json"))["starts"]
        # Triton chooses its interpreter as it is imported, which here it has been.
        needs_triton = any(start["kind"] == "kernel" for start in starts)
        return needs_triton or sys.modules["torch"].cuda.is_initialized() or session.settings.mode


def _become_the_command(arguments, env, out, err):
    status = 1
    try:
        os.environ |= env
        os.dup2(out.fileno(), 1), os.dup2(err.fileno(), 2)
        sys.stdout, sys.stderr = (os.fdopen(n, "w", buffering=1, closefd=False) for n in (1, 2))
        sys.excepthook, threading.excepthook = sys.__excepthook__, threading.__excepthook__
        sys.unraisablehook = sys.__unraisablehook__
        sys.argv = ["saferepr", *arguments]
        try:
            status = main()
        except SystemExit as exit:
            status = exit.code or 0
        except BaseException:
            sys.excepthook(*sys.exc_info())
        atexit._run_exitfuncs()
        sys.stdout.flush()
    finally:
        os._exit(status if isinstance(status, int) else 1)
