"""A "cuda" device without NVIDIA's driver, as on ROCm: it has a health and nothing else."""

from __future__ import annotations

import time
from collections.abc import Container

import torch

from saferepr._base.interrupts import ours
from saferepr._watch.device.interface import Health, UnreadableError


class DriverlessDevice:
    marks_failure: str | None = "NVIDIA's driver was not found"
    has_asserted = False  # Its errors have no code.

    def __init__(self, index: int) -> None:
        self.name = torch.device("cuda", index)
        self.error: str | None = None

    def health(self, wait: float = 0.0) -> Health:
        deadline, failures = time.monotonic() + wait, 0
        while self.error is None:
            try:
                if self.is_capturing():
                    return Health.BUSY
                if torch.cuda.default_stream(self.name).query():
                    return Health.HEALTHY
            except ours(RuntimeError) as error:
                failures += 1
                if failures == 2:  # Only a sticky error comes again.
                    self.error = str(error).partition("\n")[0]
                continue
            if time.monotonic() >= deadline:
                return Health.BUSY
            time.sleep(0.001)
        return Health.DEAD

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def lane(self, threads_in_calls: Container[int], depth: int = 0) -> None:
        return None

    def prepare_rescue(self) -> None:
        return None

    def passed_unwatched(self, stream: int) -> None:
        return None

    def vouched_for(self, moment: int) -> int:
        return moment

    def stream_of(self, address: int) -> None:
        return None

    def allocated_before(self, address: int, moment: int) -> None:
        return None

    def was_allocated(self, span: object, since: int, until: int | None) -> None:
        return None

    def is_in_private_pool(self, address: int) -> bool:
        return False

    def rescue(self, address: int, into: memoryview) -> None:
        raise UnreadableError("rescue needs NVIDIA's driver")

    def keep(self, spans: object) -> None:
        """Do nothing, since this device gives up no memory."""

    def retry_rescue(self) -> None:
        """Do nothing, since this device has no rescue."""
