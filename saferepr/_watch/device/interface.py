"""What the other layers may ask of a device."""

from __future__ import annotations

from collections.abc import Container, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

import torch

WITNESS_LIMIT = 1 << 20


class Span(NamedTuple):
    address: int
    size: int


class Witness(NamedTuple):
    """The host's copy of the device's memory at `address`, as it was just before a call."""

    address: int
    data: memoryview


class Health(Enum):
    HEALTHY = auto()
    BUSY = auto()
    DEAD = auto()


class UnreadableError(Exception):
    """Device memory cannot be rescued. The message is the reason, for the user."""


class Lane(Protocol):
    """The marks of one thread on one stream. A call lies between an odd mark and the next."""

    stream: int

    @property
    def issued(self) -> int:
        """The last mark that has been queued."""

    def reached(self) -> int:
        """The last mark that the device has passed."""

    def enter(self, operands: Sequence[Span]) -> list[Witness] | None:
        """Queue witnesses of `operands` and an opening mark; None if marks must stand aside."""

    def leave(self) -> None:
        """Queue the closing mark, if a call is open. Doing so twice is harmless."""


class Device(Protocol):
    """A GPU. A moment in its life is the number of allocations that had been made by then."""

    name: torch.device
    error: str | None  # It tells what the device died of.
    has_asserted: bool

    @property
    def marks_failure(self) -> str | None:
        """Why marks do not work here."""

    def health(self, wait: float = 0.0) -> Health:
        """The device's health, with no launch. A busy one is polled for up to `wait` seconds."""

    def is_capturing(self) -> bool:
        """Whether a graph capture forbids this thread to read or wait."""

    def lane(self, threads_in_calls: Container[int], depth: int = 0) -> Lane | None:
        """The lane of the calling thread and its current stream, for calls nested that deep."""

    def prepare_rescue(self) -> int | None:
        """Make new memory ready for rescue, and return the present moment if that is known."""

    def passed_unwatched(self, stream: int) -> int | None:
        """A moment that `stream` is known to have passed, apart from any watched call."""

    def vouched_for(self, moment: int) -> int:
        """The moment before which every block had been filled, for a mark queued at `moment`."""

    def stream_of(self, address: int) -> int | None:
        """The stream that the memory at `address` was allocated on."""

    def allocated_before(self, address: int, moment: int) -> bool | None:
        """Whether the block that now holds `address` is older than that. None if unknown."""

    def was_allocated(self, span: Span, since: int, until: int | None) -> bool | None:
        """Whether any of it was handed out between those moments. None if unknown."""

    def is_in_private_pool(self, address: int) -> bool:
        """A CUDA graph reuses such memory without the allocator's knowing."""

    def rescue(self, address: int, into: memoryview) -> None:
        """Read frozen memory, or raise UnreadableError."""

    def keep(self, spans: Sequence[Span]) -> None:
        """Keep rescue from giving up this memory, which may be read although torch has freed it."""

    def retry_rescue(self) -> None:
        """Forget that rescue has failed, since the user may have removed the cause."""
