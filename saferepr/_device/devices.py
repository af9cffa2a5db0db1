"""The devices of this process, and the background work that watching them takes."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable

import torch

from saferepr._contain import contained
from saferepr._device import driver
from saferepr._device.driverless import DriverlessDevice
from saferepr._device.history import recording
from saferepr._device.interface import Device, Health
from saferepr._device.saferepr_cuda import CudaDevice

_FIRST_TICK_SECONDS, _TICK_SECONDS = 0.02, 0.25

known: dict[torch.device, Device] = {}
watched_from_the_start = False


def has_driver() -> bool:
    return torch.version.hip is None and driver.load() is not None


def _discover(starting: bool = False) -> None:
    if not (starting or torch.cuda.is_initialized()):
        return
    kind: Callable[[int], Device] = CudaDevice if has_driver() else DriverlessDevice
    # Cheap after the first call; asked only once CUDA has started, so that it starts nothing.
    for index in range(torch.cuda.device_count()):
        if (name := torch.device("cuda", index)) not in known:
            known.setdefault(name, kind(index))


def device_for(name: torch.device) -> Device | None:
    """None for a device that cannot die, such as the CPU."""
    if name.type == "cuda" and name not in known:
        _discover()
    device = known.get(name)
    return device if device and _has_context(device) else None


def _has_context(device: Device) -> bool:
    if device.error is not None:
        return True
    if isinstance(device, DriverlessDevice):
        return torch.cuda.memory_reserved(device.name) > 0
    return not isinstance(device, CudaDevice) or driver.has_context(device.name.index)


def in_use() -> list[Device]:
    _discover()
    return [device for device in list(known.values()) if _has_context(device)]


def dead(wait: float = 0.0) -> list[Device]:
    return [device for device in in_use() if device.health(wait) is Health.DEAD]


class _Tick(threading.Thread):
    pydev_do_not_trace = is_pydev_daemon_thread = True

    def __init__(self) -> None:
        super().__init__(name="saferepr", daemon=True)
        self.stopped = threading.Event()

    def run(self) -> None:
        pause = _FIRST_TICK_SECONDS
        while not self.stopped.wait(pause):
            pause = min(1.5 * pause, _TICK_SECONDS)
            with contained():
                for device in in_use():
                    if isinstance(device, CudaDevice) and device.error is None:
                        device.tick()


_tick: _Tick | None = None


def start_watching() -> None:
    """Call as CUDA starts, when torch does not yet say that it has, or later."""
    global _tick, watched_from_the_start
    if _tick is None:
        watched_from_the_start = not torch.cuda.is_initialized()
        _discover(starting=True)
        _set_watched(True)
        recording.start()
        _tick = _Tick()
        _tick.start()


def stop_watching() -> None:
    stop_tick()
    _set_watched(False)
    if all(device.error is None for device in known.values()):
        recording.stop()


@atexit.register
def stop_tick() -> None:
    global _tick
    tick, _tick = _tick, None
    if tick:
        tick.stopped.set()
        tick.join(1)


def _set_watched(watched: bool) -> None:
    for device in known.values():
        if isinstance(device, CudaDevice):
            device.watched = watched


def _forget() -> None:
    """A forked child has no contexts. With no device known, the wrappers pass through."""
    global _tick
    _tick = None
    known.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
