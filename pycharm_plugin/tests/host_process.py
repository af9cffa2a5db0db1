"""The Java host, with the built jar in it, as a process that takes commands and gives events."""

import os
import subprocess
import tempfile
import threading
from urllib.parse import quote, unquote_plus

TIMEOUT = 180


class HostProcess:
    def __init__(self, class_path, jar, on_evaluate):
        self._events, self._on_evaluate = [], on_evaluate
        self._changed, self._sending = threading.Condition(), threading.Lock()
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        env = {**os.environ, "LD_PRELOAD": "", "LC_ALL": "C.UTF-8"}  # the rig is not for Java
        options = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "--class-path", class_path]
        self._process = subprocess.Popen(
            ["java", *options, "saferepr.host.Host", jar],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=env,
            text=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self._process.stdout:
            kind, *fields = map(unquote_plus, line.rstrip("\n").split("\t"))
            if kind == "evaluate":
                threading.Thread(target=self._on_evaluate, args=fields, daemon=True).start()
            with self._changed:
                self._events.append((kind, fields))
                self._changed.notify_all()

    def send(self, *fields):
        with self._sending:
            if not self._process.stdin.closed:
                print(*(quote(str(f)) for f in fields), sep="\t", file=self._process.stdin)
                self._process.stdin.flush()

    def seen(self, kind):
        """The events of this kind that have not been taken."""
        with self._changed:
            return [fields for each, fields in self._events if each == kind]

    def take(self, kind):
        with self._changed:
            self._changed.wait_for(lambda: self.seen(kind) or self.seen("violation"), TIMEOUT)
            assert not self.seen("violation")
            assert self.seen(kind), f"no {kind}; balloons: {self.seen('balloon')}\n{self.log}"
            fields = self.seen(kind)[0]
            self._events.remove((kind, fields))
            return fields

    @property
    def log(self):
        """What would be in idea.log."""
        return os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace")

    def close(self):
        with self._sending:
            self._process.stdin.close()
        try:
            self._process.wait(30)
        finally:
            self._process.kill()
            self._reader.join()
            self._process.stdout.close()
            self._log.close()
