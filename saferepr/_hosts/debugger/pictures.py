"""The tensors that an editor is showing as pictures. None is kept beyond its stop."""

from __future__ import annotations

import ast
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from saferepr._base.errors import SafereprError
from saferepr._base.state import session
from saferepr._base.views import plain_torch
from saferepr._hosts import debugger
from saferepr._hosts.debugger.expressions import as_python
from saferepr._inspect.diagnosis.diagnosis import Diagnosis
from saferepr._inspect.picture.guilty import guilty_subject
from saferepr._inspect.picture.subject import Subject
from saferepr._inspect.picture.summary import Summary, SummaryDict
from saferepr._inspect.picture.tiles import TileDict, Window, tile_of

_PARTS_OF_A_PATH = (
    *(ast.Expression, ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Load),
    *(ast.Slice, ast.Tuple, ast.UnaryOp, ast.USub),
)


@dataclass(frozen=True)
class _Picture:
    subject: Subject
    summary: Summary


class _Pictures(dict[str, _Picture]):
    """By their expressions."""


def open_picture(expression: str, diagnosis: Diagnosis | None) -> SummaryDict:
    """The empty expression stands for the guilty tensor."""
    tensor = _evaluated(expression) if expression else None
    with plain_torch():
        subject = guilty_subject(diagnosis) if tensor is None else Subject.of(expression, tensor)
        if subject is None:
            raise SafereprError("no tensor is known to be at fault")
        picture = session.part(_Pictures)[expression] = _Picture(subject, Summary(subject))
        debugger.when_resumed(session.part(_Pictures).clear)
        return picture.summary.to_dict()


def tile(expression: str, window: Window) -> TileDict:
    if (picture := session.part(_Pictures).get(expression)) is None:
        raise SafereprError("the program has moved on since this picture was opened")
    with plain_torch():
        return tile_of(picture.subject, picture.summary, window)


def _evaluated(expression: str) -> torch.Tensor:
    if (frame := debugger.selected_frame()) is None:
        raise SafereprError("select a frame in the call stack first")
    try:
        tree = ast.parse(as_python(expression).strip(), mode="eval")
        # A part of a dead tensor stays where it is, and so keeps its source and its bad elements.
        is_path = all(isinstance(node, _PARTS_OF_A_PATH) for node in ast.walk(tree))
        with plain_torch() if is_path else nullcontext():
            value = eval(
                compile(tree, "<expression>", "eval"), {**frame.f_globals, **frame.f_locals}
            )
    except Exception as error:
        raise SafereprError(f"{expression} raised {type(error).__name__}: {error}") from None
    if not isinstance(value, torch.Tensor):
        raise SafereprError(f"{expression} is a {type(value).__name__}, not a tensor")
    return value
