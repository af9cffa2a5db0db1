"""Connects the layers as the settings ask, once torch has been imported."""

from __future__ import annotations

import functools
import sys

import torch

from saferepr import _torch
from saferepr._contain import contained
from saferepr._device import devices
from saferepr._diagnose import finder
from saferepr._diagnose.bad_operand import build_error
from saferepr._hosts import abort_hook, exit_hooks, notebook
from saferepr._hosts.saferepr_startup import on_cuda_start
from saferepr._hosts.settings import current
from saferepr._record import saferepr_wrappers as wrappers
from saferepr._record.guard import guard_with
from saferepr._render import saferepr_reprs as reprs
from saferepr._text import say

_OLDEST_TO_WATCH = (2, 9)

_rendering = _waiting_for_cuda = False


def obstacle_to_watching() -> str | None:
    if _torch.VERSION < _OLDEST_TO_WATCH:
        return f"need torch 2.9 or later, and this is {torch.__version__}"
    if torch.version.cuda is None:
        return "need a CUDA build of torch and NVIDIA's driver"
    return None if devices.has_driver() else "need NVIDIA's driver, which was not found"


@functools.cache
def _say_once(obstacle: str) -> None:
    say(f"saferepr: watch and guard {obstacle}; only the safe display is on")


def follow_settings() -> None:
    global _rendering, _waiting_for_cuda
    if _rendering != (current.mode is not None):
        _rendering = not _rendering
        (reprs.hold if _rendering else reprs.release)()
    wanted = current.mode in ("watch", "guard")
    exit_hooks.switch(wanted)
    if "IPython" in sys.modules:
        notebook.switch(wanted)
    if not wanted:
        wrappers.watching, wrappers.guard = False, None
        devices.stop_watching()
        abort_hook.switch(False)
    elif torch.cuda.is_initialized():
        _watch_cuda()
    elif current.asked and (obstacle := obstacle_to_watching()):
        _say_once(obstacle)
    elif not _waiting_for_cuda:
        # Not before: calls on the CPU would pay for the wrappers too.
        _waiting_for_cuda = True
        on_cuda_start(_watch_cuda)


def _watch_cuda() -> None:
    if current.mode not in ("watch", "guard"):
        return
    with contained():
        if obstacle := obstacle_to_watching():
            _say_once(obstacle)
            return
        devices.start_watching()
        abort_hook.switch(True)
        watch_operators(guarded=current.mode == "guard")


def watch_operators(guarded: bool) -> None:
    wrappers.register()
    wrappers.watching, wrappers.guard = True, guard_with(build_error) if guarded else None


def must_stay_on(error: BaseException | None) -> bool:
    """After a `with`, a dead device still needs the safe display, and an error its report."""
    if error and finder.diagnose(error, wait=0):
        exit_hooks.expect(error)
    return bool(devices.dead())
