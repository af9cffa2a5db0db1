"""Turns saferepr on and off. Imports no torch: the wiring waits until the program does."""

from __future__ import annotations

import dataclasses
import os
import sys
import threading

from saferepr._contain import contained
from saferepr._errors import SafereprError
from saferepr._hosts.settings import MODES, Settings, current
from saferepr._saferepr_untraced import after_import
from saferepr._text import one_line

_lock = threading.RLock()
_waiting_for_torch = False
is_forked = False


def is_off() -> bool:
    return os.environ.get("SAFEREPR", "").strip().lower() == "off"


def mode_from_environment() -> str | None:
    mode = os.environ.get("SAFEREPR", "").strip().lower()
    if mode not in (*MODES, "off", ""):
        raise SafereprError(
            f"SAFEREPR is {one_line(repr(mode))}; it must be render, watch, guard or off"
        )
    return mode if mode in MODES else None


class Installed:
    """Leaving its `with` block restores the settings from before."""

    def __init__(self, previous: Settings) -> None:
        self._previous = previous

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with contained():
            wiring = sys.modules.get("saferepr._hosts.wiring")
            if self._previous.mode is None and wiring and wiring.must_stay_on(error):
                return
        _apply(self._previous)

    def __repr__(self) -> str:
        return f"<saferepr is {f'in {current.mode} mode' if current.mode else 'off'}>"


def install(
    mode: str | None, budget: int | None, save: bool | None, asked: bool = True
) -> Installed:
    if mode is not None and mode not in MODES:
        raise SafereprError(
            f"mode must be 'render', 'watch' or 'guard', not {one_line(repr(mode))}"
        )
    is_size = type(budget) in (int, float) and 0 <= (budget or 0) < 2**63
    if budget is not None and not is_size:
        raise SafereprError(
            f"budget must be a number of bytes, 0 or more, not {one_line(repr(budget))}"
        )
    if save not in (None, True, False):
        raise SafereprError(f"save must be True or False, not {one_line(repr(save))}")
    previous = dataclasses.replace(current)
    if not is_off():
        settings = Settings(
            mode=mode or current.mode or mode_from_environment() or "watch",
            budget=current.budget if budget is None else int(budget),
            save=current.save if save is None else save,
            save_as=current.save_as,
            asked=asked or current.asked,
        )
        _apply(settings)
    return Installed(previous)


def uninstall() -> None:
    _apply(dataclasses.replace(current, mode=None))


def _apply(settings: Settings) -> None:
    global _waiting_for_torch
    vars(current).update(vars(settings))
    if "torch" in sys.modules and not _waiting_for_torch:
        _wire()
    elif settings.mode and not _waiting_for_torch:
        _waiting_for_torch = True
        after_import("torch", _wire)


def _wire(*_: object) -> None:
    global _waiting_for_torch
    _waiting_for_torch = False
    with _lock, contained():
        from saferepr._hosts import wiring

        wiring.follow_settings()


def _turn_off_in_child() -> None:
    global _lock, is_forked
    _lock, is_forked = threading.RLock(), True
    if current.mode and not _waiting_for_torch:
        uninstall()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_turn_off_in_child)
