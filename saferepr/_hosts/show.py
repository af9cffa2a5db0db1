"""`saferepr show`: a fault file's report and variables. Runs no code and needs no torch."""

from __future__ import annotations

from typing import Any

from saferepr._places import short_path
from saferepr._text import one_line, printable

_WHEN = {"culprit": "as they were at the culprit", "now": "as they were when the file was saved"}


def shown(manifest: dict[str, Any]) -> dict[str, Any]:
    return {key: manifest[key] for key in ("format", "diagnosis", "headline", "report", "frames")}


def text_of(manifest: dict[str, Any]) -> str:
    lines = [manifest["report"] or "saferepr: nothing was wrong when this file was saved"]
    when = None
    for frame in manifest["frames"]:
        if frame["when"] != when:
            when = frame["when"]
            lines += ["", f"Variables {_WHEN.get(when, one_line(when))}:"]
        at, variables = frame["location"], frame["variables"]
        file = manifest["cells"].get(at["file"]) or short_path(at["file"])
        lines += ["", one_line(f"{file}:{at['line']} in {at['function']}", 1000)]
        width = min(24, max(map(len, variables), default=0))
        lines += [
            f"  {one_line(n):<{width}}  {one_line(str(v), 400)}" for n, v in variables.items()
        ]
    return printable("\n".join(lines))
