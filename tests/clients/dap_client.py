"""A small Debug Adapter Protocol client that plays VS Code's side against real debugpy.

Standard library only. The adapter is driven over stdio; every socket is on 127.0.0.1.
The interface matches pydevd_client.PydevdClient, so one check can drive both.

    with DapClient("venv/bin/python", "train.py", env={"SEED": "0"}) as dbg:
        dbg.set_breakpoints("train.py", [12])
        dbg.set_exception_filters(["uncaught"])     # or "raised", "userUnhandled"
        dbg.run()
        stop = dbg.wait_for_stop()
        frame = dbg.stack(stop)[0]
        x = dbg.locals(frame)["x"]                  # scopes(frame) lists every scope
        print(x.value, list(dbg.variables(x)))
        print(dbg.evaluate(frame, "x.shape", context="hover").value)
        dbg.resume(stop)
        print(dbg.wait_for_exit(), dbg.output)

debugger_path is a folder that contains the `debugpy` package. Giving one imitates VS Code's
bundled copy: the debuggee's interpreter then needs no debugpy. By default the copy installed
for `python` is used. Other keywords go into the launch configuration (justMyCode=False,
showReturnValue=True, ...). accept_child() returns a client for an auto-attached subprocess.
A refused request raises DebuggerError and silence raises TimeoutError; an expression that
raises comes back as a Variable with error=True.
"""

from __future__ import annotations

import itertools
import json
import os
import socket
import subprocess
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass, field

LOOPBACK = "127.0.0.1"


class DebuggerError(RuntimeError):
    """The debugger refused a request or went away."""


@dataclass
class Stop:
    thread: int
    reason: str  # "breakpoint", "exception", "step", "pause"
    raw: dict = field(repr=False)


@dataclass
class Frame:
    thread: int
    id: int
    name: str
    file: str
    line: int


@dataclass
class Variable:
    """A variable, an evaluation result or a scope. Pass it to variables() to expand it."""

    name: str
    value: str = ""
    type: str = ""
    expandable: bool = False
    error: bool = False
    raw: dict = field(default_factory=dict, repr=False)


def _variable(name, value, raw):
    return Variable(name, value, raw.get("type", ""), raw["variablesReference"] > 0, raw=raw)


class DapSession:
    """One DAP connection, to the launched process or to one of its children."""

    def __init__(self, reader, writer, start_command, config, timeout):
        self.timeout = timeout
        self.output = ""  # the debuggee's stdout and stderr, and the debugger's warnings
        self._reader, self._writer = reader, writer
        self._seq = itertools.count(1)
        self._inbox, self._eof, self._children = [], False, []
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._read_forever, daemon=True)
        self._thread.start()
        try:
            self.request(
                "initialize",
                adapterID="debugpy",
                clientID="vscode",
                pathFormat="path",
                linesStartAt1=True,
                columnsStartAt1=True,
                supportsVariableType=True,
            )
            self._start_seq = self.send(start_command, **config)  # answered after run()
            first = self._take(
                "the initialized event",
                lambda m: (
                    m.get("event") == "initialized" or m.get("request_seq") == self._start_seq
                ),
            )
            if first["type"] == "response":
                raise DebuggerError(first.get("message", "could not start"))
        except BaseException:
            self.close()
            raise

    # Wire level

    def _read_forever(self):
        try:
            while header := self._reader.readline():
                self._reader.readline()
                message = json.loads(self._reader.read(int(header.split(b":")[1])))
                with self._changed:
                    if message.get("event") != "output":
                        self._inbox.append(message)
                    elif message["body"].get("category") != "telemetry":
                        self.output += message["body"]["output"]
                    self._changed.notify_all()
        except (OSError, ValueError):
            pass
        with self._changed:
            self._eof = True
            self._changed.notify_all()

    def _take(self, what, matches, timeout=None):
        def find():
            return next((m for m in self._inbox if matches(m)), None)

        def ended():
            return self._eof or any(m.get("event") == "terminated" for m in self._inbox)

        with self._changed:
            self._changed.wait_for(lambda: find() or ended(), timeout or self.timeout)
            if message := find():
                self._inbox.remove(message)
                return message
            error = DebuggerError if ended() else TimeoutError
            raise error(f"never received {what}; output:\n{self.output[-2000:]}")

    def send(self, command, /, **arguments):
        """Send a request without waiting for it. Returns its number, for response()."""
        seq = next(self._seq)
        message = {"seq": seq, "type": "request", "command": command, "arguments": arguments}
        body = json.dumps(message).encode()
        self._writer.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self._writer.flush()
        return seq

    def response(self, seq, timeout=None):
        message = self._take(f"response {seq}", lambda m: m.get("request_seq") == seq, timeout)
        if not message["success"]:
            raise DebuggerError(message.get("message", ""), message)
        return message.get("body", {})

    def request(self, command, /, **arguments):
        return self.response(self.send(command, **arguments))

    def wait_for_event(self, name, timeout=None):
        return self._take(f"a {name} event", lambda m: m.get("event") == name, timeout).get("body")

    # Configuration and control

    def set_breakpoints(self, file, lines):
        """Replace the breakpoints in one file."""
        self.request(
            "setBreakpoints",
            source={"path": os.path.abspath(file)},
            breakpoints=[{"line": line} for line in lines],
        )

    def set_exception_filters(self, filters):
        self.request("setExceptionBreakpoints", filters=list(filters))

    def run(self):
        """Finish configuration and let the program start."""
        self.request("configurationDone")
        self.response(self._start_seq)

    def wait_for_stop(self, timeout=None):
        body = self.wait_for_event("stopped", timeout)
        return Stop(body["threadId"], body["reason"], body)

    def resume(self, stop):
        self.request("continue", threadId=stop.thread)

    def step_over(self, stop):
        self.request("next", threadId=stop.thread)

    def step_into(self, stop):
        self.request("stepIn", threadId=stop.thread)

    def accept_child(self, timeout=None):
        """Attach to the next Python subprocess. Configure the result, then call its run()."""
        config = self.wait_for_event("debugpyAttach", timeout)
        with socket.create_connection((LOOPBACK, config["connect"]["port"])) as sock:
            reader, writer = sock.makefile("rb"), sock.makefile("wb")  # these keep it open
        self._children.append(DapSession(reader, writer, "attach", config, self.timeout))
        return self._children[-1]

    # Inspection

    def stack(self, stop):
        """The stopped thread's frames, innermost first."""
        frames = self.request("stackTrace", threadId=stop.thread)["stackFrames"]
        return [
            Frame(stop.thread, f["id"], f["name"], f.get("source", {}).get("path", ""), f["line"])
            for f in frames
        ]

    def scopes(self, frame):
        scopes = self.request("scopes", frameId=frame.id)["scopes"]
        return {s["name"]: _variable(s["name"], "", s) for s in scopes}

    def variables(self, parent):
        """The children of a scope or variable, by name."""
        body = self.request("variables", variablesReference=parent.raw["variablesReference"])
        return {v["name"]: _variable(v["name"], v["value"], v) for v in body["variables"]}

    def locals(self, frame):
        return self.variables(self.scopes(frame)["Locals"])

    def evaluate(self, frame, expression, context="watch"):
        """context is "watch", "hover", "repl" or "clipboard"."""
        try:
            body = self.request(
                "evaluate", frameId=frame.id, expression=expression, context=context
            )
        except DebuggerError as error:
            if len(error.args) == 1:  # no response at all
                raise
            text, message = error.args
            return Variable(
                expression,
                text or message.get("body", {}).get("result", ""),
                error=True,
                raw=message,
            )
        return _variable(expression, body["result"], body)

    def exception_info(self, stop):
        return self.request("exceptionInfo", threadId=stop.thread)

    # Shutdown

    def close(self):
        for child in self._children:
            child.close()
        with suppress(DebuggerError, OSError, ValueError):  # already gone
            self.response(self.send("disconnect", terminateDebuggee=True), timeout=5)
        with suppress(OSError):
            self._writer.close()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()


class DapClient(DapSession):
    """Starts a debugpy adapter and launches `script` under it. Nothing runs until run()."""

    def __init__(
        self,
        python,
        script,
        args=(),
        *,
        env=None,
        cwd=None,
        debugger_path=None,
        timeout=60,
        **launch_config,
    ):
        python, script = os.fspath(python), os.path.abspath(script)
        if os.path.dirname(python):
            python = os.path.abspath(python)
        adapter = ["-m", "debugpy.adapter"]
        if debugger_path:
            adapter = [os.path.join(os.path.abspath(debugger_path), "debugpy", "adapter")]
        config = {
            "type": "debugpy",
            "request": "launch",
            "name": "check",
            "python": python,
            "program": script,
            "args": list(args),
            "env": dict(env or {}),
            "cwd": os.path.abspath(cwd or os.path.dirname(script)),
            "console": "internalConsole",
            **launch_config,
        }
        with tempfile.TemporaryFile() as log:  # the adapter is noisy at shutdown
            self._adapter = subprocess.Popen(
                [python, *adapter], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
            try:
                super().__init__(
                    self._adapter.stdout, self._adapter.stdin, "launch", config, timeout
                )
            except (DebuggerError, OSError) as error:
                log.seek(0)
                detail = log.read().decode(errors="replace")
                raise DebuggerError(f"debugpy did not start: {error}\n{detail}") from error

    def wait_for_exit(self, timeout=None):
        """The debuggee's exit code."""
        return self.wait_for_event("exited", timeout)["exitCode"]

    def close(self):
        super().close()
        try:
            self._adapter.wait(5)
        except subprocess.TimeoutExpired:
            self._adapter.kill()
            self._adapter.wait()
        self._thread.join(2)
        if not self._thread.is_alive():
            self._reader.close()
