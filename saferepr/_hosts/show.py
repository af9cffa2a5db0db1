"""`saferepr show`: a fault file's report and variables. Runs no code and needs no torch."""

from __future__ import annotations

from typing import Any

from saferepr._places import short_path
from saferepr._text import MAY_HAVE_CHANGED, one_line, printable

_AT_THE_CULPRIT = "Variables as they were at the culprit, and `later`, when the file was saved:"
_WHEN_SAVED = "Variables as they were when the file was saved:"
_LATER = "  later"


def shown(manifest: dict[str, Any]) -> dict[str, Any]:
    return {key: manifest[key] for key in ("format", "diagnosis", "headline", "report", "frames")}


def text_of(manifest: dict[str, Any]) -> str:
    lines = [manifest["report"] or "saferepr: nothing was wrong when this file was saved"]
    at_culprit = [frame for frame in manifest["frames"] if frame["when"] == "culprit"]
    when_saved = [frame for frame in manifest["frames"] if frame["when"] != "culprit"]
    if at_culprit:
        lines += ["", _AT_THE_CULPRIT]
    for frame in at_culprit:
        later = next((each for each in when_saved if _function(each) == _function(frame)), None)
        if later:
            when_saved.remove(later)
        lines += _frame_lines(frame, later["variables"] if later else {}, manifest["cells"])
    if when_saved:
        lines += ["", _WHEN_SAVED]
    for frame in when_saved:
        lines += _frame_lines(frame, {}, manifest["cells"])
    return printable("\n".join(lines))


def _function(frame: dict[str, Any]) -> tuple[str, str]:
    return frame["location"]["file"], frame["location"]["function"]


def _frame_lines(frame: dict[str, Any], later: dict[str, str], cells: dict[str, str]) -> list[str]:
    at, variables, rows = frame["location"], frame["variables"], []
    for name in {**variables, **later}:
        rows.append((one_line(name), variables.get(name, "(not known)")))
        if name in later and variables.get(name) not in (
            later[name],
            f"{MAY_HAVE_CHANGED} {later[name]}",
        ):
            rows.append((_LATER, later[name]))
    width = min(24, max((len(name) for name, _ in rows), default=0))
    file = cells.get(at["file"]) or short_path(at["file"])
    heading = one_line(f"{file}:{at['line']} in {at['function']}", 1000)
    return ["", heading, *(f"  {name:<{width}}  {one_line(str(v), 400)}" for name, v in rows)]
