"""The expressions that reach what the variables view shows."""

from __future__ import annotations

import ast
import re

from saferepr._base.text import MAY_HAVE_CHANGED
from saferepr._hosts.debugger.fault_entry import IDENTIFIER, NAME, frame_identifier
from saferepr._inspect.display.children import BAD

ATTRIBUTES = "all attributes"

_LAST_SLICE = re.compile(r"\[\d+:\d+\]$")
_NEEDS_NO_BRACKETS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)
# PyCharm makes a child's expression by joining the names on the way to it with dots.
_JOINED_NAMES = (
    (rf"^{NAME}\b", IDENTIFIER),
    (rf" {re.escape(MAY_HAVE_CHANGED)}", ""),
    (r"\.then, in ([<>\w]+(?: \d+)?)", lambda found: f".{frame_identifier(found[1])}"),
    (rf"\.{ATTRIBUTES}\b", ""),
    (rf" {re.escape(BAD)}", ""),
    (r"\.values(?=\.\[)", ""),
    (r"\.\[\d+:\d+\](?=\.\[)", ""),
    (r"\.\[", "["),
    (r"\.(\d+)\b", r"[\1]"),
)


def _parsed(text: str) -> ast.Module | None:
    try:
        return ast.parse(text.replace("@LINE@", "\n").strip())
    except (SyntaxError, ValueError):
        return None


def as_python(expression: str) -> str:
    """The expression as Python, if it is PyCharm's path to one of saferepr's own children."""
    if _parsed(expression):
        return expression
    rewritten = expression
    for pattern, replacement in _JOINED_NAMES:
        rewritten = re.sub(pattern, replacement, rewritten)
    return rewritten if _parsed(rewritten) else expression


def expression_of(template: str, parent: str) -> str:
    """`template` is a child's `expression`."""
    parent = as_python(parent)
    tree = _parsed(parent)
    value = getattr(tree.body[0], "value", None) if tree and tree.body else None
    if value and not isinstance(value, _NEEDS_NO_BRACKETS):
        parent = f"({parent})"
    if template.startswith("{rows}"):
        return _LAST_SLICE.sub("", parent) + template.removeprefix("{rows}")
    return template.replace("{}", parent, 1)
