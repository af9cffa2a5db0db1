"""The steps of a frame whose source has been edited since its variables were saved."""

from __future__ import annotations

import ast
from dataclasses import replace

from saferepr._replay.restart.outline import Outline, outline_of
from saferepr._replay.restart.revision import Revision


def edited_outline(
    old: Outline, cut: int, revision: Revision, name: str, first_line: int
) -> Outline | None:
    """The new steps, which run from the place of the old step `cut` through all that was edited."""
    last = old.rest[0].statement
    first, final = _lines_now(last, revision)
    new = outline_of(revision.new, name, revision.line_of(first_line), first, None)
    if new is None:
        return None
    *steps, ending = new.steps
    # An edited statement runs whole. Otherwise the last step may be only a header.
    tail = (
        [s for s in new.rest if s.statement.lineno <= final] if _is_edited(last, revision) else []
    )
    steps += tail or [ending]
    start = _first_line_to_run(old, cut, revision)
    kept = [step for step in steps[:-1] if step.statement.lineno >= start] + steps[-1:]
    return replace(new, steps=kept, rest=new.rest[max(0, len(tail) - 1) :])


def _is_edited(statement: ast.stmt, revision: Revision) -> bool:
    return any(statement.lineno in change.old for change in revision.changes)


def _lines_now(last: ast.stmt, revision: Revision) -> tuple[int, int]:
    """The first and the last line of what has become of the last step."""
    lines = revision.new.split("\n")
    for change in revision.changes:
        if last.lineno in change.old:
            # It may have been put under an `if`, or have become several statements.
            beside = [n for n in change.new if _indentation(lines[n - 1]) == last.col_offset]
            if beside:
                return beside[0], change.new[-1]
    return (revision.line_of(last.lineno),) * 2


def _indentation(line: str) -> int | None:
    text = line.lstrip()
    return len(line) - len(text) if text and not text.startswith(("#", ")", "]", "}")) else None


def _first_line_to_run(old: Outline, cut: int, revision: Revision) -> int:
    """What has been put in just ahead of the first step has never run, so it runs too."""
    line = old.steps[cut].statement.lineno
    start = revision.line_of(line)
    for change in revision.changes:
        if change.old.start == line:
            return min(start, change.new.start)
    return start
