"""The registers and the memory of all the threads of one launch."""

import ctypes
import math

import numpy as np

from cudarig_ptx.parsing import TYPES

ILLEGAL_ADDRESS, MISALIGNED_ADDRESS = 700, 716
WARP = 32

rig = ctypes.CDLL(None)
rig.cudarig_backing.restype, rig.cudarig_backing.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
rig.cudarig_reachable.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

# This is all of the host's memory. It cannot start at 0, so the address n is MEMORY[n - 1].
MEMORY = np.frombuffer((ctypes.c_uint8 * 2**47).from_address(1), np.uint8)


class Fault(Exception):
    """Its arguments are the driver's status and the device's text."""


class Threads:
    def __init__(self, kernel, grid, block, shared_bytes, parameters):
        self.kernel, self._block_size = kernel, math.prod(block)
        self._count = math.prod(grid) * self._block_size
        self.counters = np.zeros(self._count, int)  # That of a thread that has ended is -1.
        self.active = np.arange(self._count)
        self.call_arguments = {}
        self._shared = np.zeros((math.prod(grid), shared_bytes + 16), np.uint8)
        values = {"%laneid": self.active % WARP, "global_smem": 0}
        indices = np.unravel_index(self.active, (*grid[::-1], *block[::-1]))
        for n, axis in enumerate("xyz"):
            values |= {f"%ctaid.{axis}": indices[2 - n], f"%nctaid.{axis}": grid[n]}
            values |= {f"%tid.{axis}": indices[5 - n], f"%ntid.{axis}": block[n]}
        values |= {name: ctypes.addressof(data) for name, data in kernel.constants.items()}
        for name, size in kernel.parameter_sizes.items():
            values[name], parameters = parameters, parameters + size
        self._registers = {
            name: np.broadcast_to(value, self._count).astype(np.uint64)
            for name, value in values.items()
        }

    def take_step(self, place, guard):
        """Make active those that stand at `place` and pass `guard`. Says whether any do."""
        self.active = np.flatnonzero(self.counters == place)
        self.counters[self.active] += 1
        if guard:
            self.active = self.active[self.get(guard, TYPES["pred"])]
        return len(self.active) > 0

    def register(self, name):
        """Its bits in every thread. Any other name that is unknown is a gap in the rig."""
        if name.startswith("%") and name not in self._registers:
            self._registers[name] = np.zeros(self._count, np.uint64)
        return self._registers[name]

    def get(self, operand, dtype):
        if operand.startswith("!"):
            return ~self.get(operand[1:], dtype)
        if operand[0] in "-0123456789":
            is_float = operand[:2] in ("0f", "0d")
            number = int(operand[2:], 16) if is_float else int(operand.rstrip("U"), 0)
            bits = np.full(len(self.active), number % 2**64, np.uint64)
        else:
            bits = self.register(operand)[self.active]
        return bits != 0 if dtype.kind == "b" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def put(self, name, values, dtype):
        values = np.asarray(values).astype(dtype)
        bits = values.view(f"u{dtype.itemsize}") if dtype.kind == "f" else values
        if name not in self._registers:
            self._registers[name] = np.zeros(self._count, np.uint64)
        self._registers[name][self.active] = bits.astype(np.uint64)

    def cells(self, operand, modifiers, size):
        """The indices in MEMORY of `size` bytes for each active thread."""
        base, _, offset = operand.strip("[]").replace(" ", "").partition("+")
        pointer = TYPES["s32" if "shared" in modifiers else "s64"]
        addresses = self.get(base, pointer).astype(np.int64) + int(offset or "0", 0)
        if "shared" in modifiers:
            blocks = self.active // self._block_size
            addresses += self._shared.ctypes.data + blocks * self._shared.shape[1]
        elif "param" not in modifiers:
            addresses = _behind_the_device(addresses, size)
        return addresses[:, None] - 1 + np.arange(size)


def _behind_the_device(addresses, size):
    if not all(rig.cudarig_reachable(int(page) << 12, 1) for page in np.unique(addresses >> 12)):
        raise Fault(ILLEGAL_ADDRESS, "")
    if (addresses % size).any():
        raise Fault(MISALIGNED_ADDRESS, "")
    first = int(addresses[0])
    return addresses + (rig.cudarig_backing(first) - first)
