"""What the other layers may ask of a device."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import Protocol

import torch

WITNESS_LIMIT = 1 << 20
PAGE_BITS = 21

Span = tuple[int, int]  # address, size
Witness = tuple[int, int, memoryview, int]  # a span, and the memory and offset of the host's copy


class Health(Enum):
    HEALTHY = auto()
    BUSY = auto()
    DEAD = auto()


class UnreadableError(Exception):
    """Device memory cannot be rescued. The message is the reason, for the user."""


class Pages(set[int]):
    """The numbers of the 2 MiB pages that watched calls have met since segments last changed."""

    __slots__ = ("due",)

    def __init__(self) -> None:
        self.due = 0  # when to look for new segments, in nanoseconds; at once after a new page


class Lane(Protocol):
    """The marks of one thread on one stream. A call lies between an odd mark and the next."""

    stream: int
    issued: int
    pages: Pages
    last_used: int  # nanoseconds

    def prepare_rescue(self) -> None:
        """Make new segments ready for rescue. Slow, and useless once an error has surfaced."""

    def reached(self) -> int:
        """The last mark that the device has passed."""

    def enter(self, operands: Sequence[Span]) -> list[Witness] | None:
        """Queue witnesses of `operands` and an opening mark; None if marks must stand aside."""

    def leave(self) -> bool:
        """Queue the closing mark, and tell whether it has landed already."""


class Device(Protocol):
    name: torch.device
    error: str | None  # what the device died of

    @property
    def marks_failure(self) -> str | None:
        """Why marks do not work here."""

    def health(self, wait: float = 0.0) -> Health:
        """Launches nothing. Polls a busy device for up to `wait` seconds."""

    def is_capturing(self) -> bool:
        """Whether a graph capture forbids this thread to read or wait."""

    def lane(self, thread: int) -> Lane | None:
        """The lane of the calling thread and its current stream."""

    def passed_unwatched(self, stream: int) -> int:
        """A time, in µs, that `stream` is known to have passed without any watched call; or 0."""

    def stream_of(self, address: int) -> int | None:
        """The stream that the memory at `address` was allocated on."""

    def allocated_before(self, address: int, time_us: int) -> bool | None:
        """Whether the block that now starts at `address` is older than that. None if unknown."""

    def rescue(self, address: int, into: memoryview) -> None:
        """Read frozen memory, or raise UnreadableError."""
