"""The settings in force."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

MODES = ("render", "watch", "guard")


@dataclass
class Settings:
    mode: str | None = None  # None while saferepr is off
    budget: int = 2 << 30
    save: bool | None = None  # None: unless there is a debugger
    save_as: Path | None = None
    asked: bool = False  # by the user, and not only by a debugger's plugin


current = Settings()
