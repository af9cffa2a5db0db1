"""Runs a kernel's PTX on the rig's memory: all threads at once, each in one lane of an array."""

import ctypes
import traceback

import numpy as np
import torch

from cudarig_ptx.instructions import execute
from cudarig_ptx.parsing import parse
from cudarig_ptx.threads import Fault, Threads, rig

ILLEGAL_INSTRUCTION = 715
LONGEST_LINE = 1000
WAITS_FOR_OTHERS = ("bar", "barrier", "shfl")


def run(kernel, threads):
    while places := np.unique(threads.counters[threads.counters >= 0]).tolist():
        # Threads at a barrier wait until no other can move.
        free = (at for at in places if kernel.code[at].verb not in WAITS_FOR_OTHERS)
        instruction = kernel.code[place := next(free, places[0])]
        if threads.take_step(place, instruction.guard):
            execute(threads, instruction)


@ctypes.CFUNCTYPE(
    ctypes.c_int, *[ctypes.c_char_p] * 2, ctypes.POINTER(ctypes.c_uint), *[ctypes.c_void_p] * 2
)
def launch(ptx, name, sizes, parameters, line):
    """Returns the fault, if any, and then has written the device's text to `line`."""
    frames = torch._C._dynamo.eval_frame
    compiler = frames.set_eval_frame(None)  # Dynamo must not take this for the program's code.
    try:
        with np.errstate(all="ignore"):
            kernel = parse(ptx.decode(), name.decode())
            run(kernel, Threads(kernel, sizes[:3], sizes[3:6], sizes[6], parameters))
        return 0
    except Fault as fault:
        status, text = fault.args
    except Exception:  # A gap in the rig must be loud, and never a wrong value.
        status, text = ILLEGAL_INSTRUCTION, "cudarig: " + traceback.format_exc()[-900:]
    finally:
        frames.set_eval_frame(compiler)
    written = text.encode()[:LONGEST_LINE] + b"\0"
    ctypes.memmove(line, written, len(written))
    return status


ctypes.c_void_p.in_dll(rig, "cudarig_executor").value = ctypes.cast(launch, ctypes.c_void_p).value
