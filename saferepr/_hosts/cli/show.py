"""`saferepr show`: a fault file's report and variables. Runs no code and needs no torch."""

from __future__ import annotations

import json
import sys

from saferepr._base.colour import coloured
from saferepr._base.places import short_path
from saferepr._base.text import MAY_HAVE_CHANGED, command_line, one_line, printable
from saferepr._inspect.diagnosis.diagnosis import ONLY_ON_A_GPU, Row, row_lines
from saferepr._replay.faultfile.fault_file import FaultFile
from saferepr._replay.faultfile.manifest import SavedFrame
from saferepr._replay.run.project import culprit_now

_AT_THE_CULPRIT = "Variables as they were at the culprit, and `later`, when the file was saved:"
_WHEN_SAVED = "Variables as they were when the file was saved:"
_SHOWN = ("format", "diagnosis", "headline", "report", "frames")
_LATER = "  later"


def show(path: str, as_json: bool) -> int:
    manifest = (file := FaultFile(path)).manifest
    shown = {key: value for key, value in manifest.items() if key in _SHOWN}
    if as_json:
        shown["culprit_now"] = culprit_now(manifest)
    print(json.dumps(shown, indent=2) if as_json else _text_of(file), flush=True)
    return 0


def _report_of(file: FaultFile) -> str:
    rows, diagnosis = file.last_rows, file.manifest["diagnosis"]
    if file.manifest["starts"] and not (diagnosis and diagnosis["kind"] in ONLY_ON_A_GPU):
        rows = [Row("replay", command_line(["saferepr", "replay", str(file.path)])), *rows]
    if report := file.manifest["report"]:
        return "\n".join([report, *row_lines(rows)])
    if isinstance(error := file.manifest.get("error"), dict):
        headline = f"saferepr: the program raised {error.get('type')}: {error.get('message')}"
        return "\n".join([headline.removesuffix(": "), "", *row_lines(rows)])
    return "saferepr: nothing was wrong when this file was saved"


def _text_of(file: FaultFile) -> str:
    manifest, report = file.manifest, printable(_report_of(file))
    lines = [""]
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
    return coloured(report, sys.stdout) + printable("\n".join(lines))


def _function(frame: SavedFrame) -> tuple[str, str]:
    return frame["location"]["file"], frame["location"]["function"]


def _frame_lines(frame: SavedFrame, later: dict[str, str], cells: dict[str, str]) -> list[str]:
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
