"""Joins the Java host to real debuggers, and does what a user of PyCharm would do.

With pydevd, as PyDebugProcess.java has it, a child process joins its parent's session, and every
evaluation goes to the selected frame. The debugpy front end is closed source: here a child gets a
session of its own, and an evaluation goes to the frame that was asked.
"""

import html
import os
import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass

import dap_client
import pydevd_client
from host_process import TIMEOUT, HostProcess
from make_bundle import ROOT

DEBUGGERS = {
    "pydevd": ROOT / ".venv" / "debuggers" / "pydevd-pycharm-263.7307.50",
    "debugpy": ROOT / ".venv" / "debuggers" / "debugpy-1.8.23",
}
_REFUSALS = (dap_client.DebuggerError, pydevd_client.DebuggerError, OSError)


@dataclass
class Balloon:
    number: str
    group: str
    title: str
    content: str
    links: str
    type: str

    @property
    def text(self):
        return html.unescape(self.content.replace("<br>", "\n")).replace("\xa0", " ")


class Session:
    def __init__(self, ide, backend, client, profile, python):
        self.ide, self.backend, self.client, self.python = ide, backend, client, python
        self.id, self.stop, self.frame = str(len(ide.sessions)), None, None
        self.frames = []  # (client, frame), by the number that the host knows; the last is selected
        ide.sessions.append(self)
        ide.host.send("start", self.id, profile, python)

    def run(self, file=None, *lines):
        self.client.set_exception_filters(["uncaught"])
        if lines:
            self.client.set_breakpoints(file, lines)
        self.client.run()
        return self.wait_for_pause()

    def wait_for_pause(self):
        self.stop = self.client.wait_for_stop()
        self._show("pause", self.client.stack(self.stop)[0])
        return self

    def select(self, function):
        self._show("select", next(f for f in self.client.stack(self.stop) if f.name == function))

    def _show(self, command, frame):
        self.frame = frame
        self.frames.append((self.client, frame))
        self.ide.host.send(command, self.id, len(self.frames) - 1, frame.file)

    def resume(self):
        self.ide.host.send("resume", self.id)
        self.client.resume(self.stop)
        return self

    def end(self):
        self.ide.host.send("stop", self.id)
        self.ide.settle()

    def accept_child(self):
        """The session in which the child has stopped."""
        child = self.client.accept_child()
        if self.backend == "debugpy":
            return Session(self.ide, self.backend, child, "other", self.python).run()
        self.client = child
        return self.run()

    def button(self):
        self.ide.host.send("update", self.id)
        return self.ide.host.take("button")[0]

    def click(self):
        assert self.button() == "enabled"
        self.ide.host.send("click", self.id)

    def variable(self, name):
        return self.client.locals(self.frame)[name].value

    def evaluate(self, expression):
        return self.client.evaluate(self.frame, expression).value


class Ide:
    def __init__(self, class_path, plugin):
        self.sessions, self._clients = [], ExitStack()
        self.answering = threading.Event()  # cleared, the debugger seems to hang
        self.answering.set()
        self.host = HostProcess(class_path, plugin / "lib" / "saferepr.jar", self._evaluate)

    def debug(
        self, backend, script, *arguments, python=sys.executable, profile="python", **options
    ):
        env = {"SAFEREPR_DEBUG": "1", **options.pop("env", {})}
        if backend == "pydevd" and sys.version_info >= (3, 12):
            env["USE_LOW_IMPACT_MONITORING"] = "1"  # as the IDE does
        kind = pydevd_client.PydevdClient if backend == "pydevd" else dap_client.DapClient
        options |= {"env": env, "debugger_path": DEBUGGERS[backend], "timeout": TIMEOUT}
        client = self._clients.enter_context(kind(python, script, arguments, **options))
        return Session(self, backend, client, profile, os.fspath(python))

    def _evaluate(self, number, session_id, frame_id, expression):
        self.answering.wait()
        session = self.sessions[int(session_id)]
        client, frame = session.frames[-1 if session.backend == "pydevd" else int(frame_id)]
        try:
            result = client.evaluate(frame, expression)
            form, text = "plain" if session.backend == "pydevd" else "rendered", result.value
            form = "error" if result.error else form
        except (*_REFUSALS, ValueError) as error:
            form, text = "error", str(error)
        self.host.send("value", number, form, text)

    def settle(self):
        """Waits until the plugin has nothing left to do."""
        self.host.send("settle", "")
        self.host.take("settled")

    def balloon(self):
        return Balloon(*self.host.take("balloon"))

    def follow(self, balloon, link):
        self.host.send("link", balloon.number, link)

    def close(self):
        self.host.close()
        self.answering.set()
        self._clients.close()
