"""The yardstick for `watch`: the least that can name a culprit, done in the plainest way.

It marks ten operators, notes their stacks and exports new segments. It keeps no variables and no
witnesses, and knows one device.
"""

import collections
import ctypes
import functools
import itertools
import mmap
import sys
import threading
import time

import torch

Call = collections.namedtuple("Call", "number operator checks stack time")
View = collections.namedtuple("View", "address dtype shape strides")
KEYS_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def view_of(tensor):
    return View(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())


def below(operand, bound, lowest=0, exempt=None):
    return view_of(operand), lambda v: ((v < lowest) | (v >= bound)) & (v != exempt)


def indices(x, index, *_, **__):
    pairs = [(i, n) for i, n in zip(index, x.shape, strict=False) if i is not None]
    plain = all(i.dtype == torch.long and i.is_cuda for i, _ in pairs)
    return [below(i, n, -n) for i, n in pairs] if plain else []


def along(x, dim, index, *_, **__):
    return [below(index, x.size(dim))]


def labels(x, target, weight, reduction, ignore):
    return [below(target, x.size(min(1, x.dim() - 1)), exempt=ignore)]


ALONG = ["index_select", "gather", "scatter_.value", "scatter_add_", "index_copy_"]
RULES = {
    **dict.fromkeys(ALONG, along),
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], labels),
    "index.Tensor": indices,
    "binary_cross_entropy": lambda p, *_: [(view_of(p), lambda v: ~((v >= 0) & (v <= 1)))],
    "multinomial": lambda p, *_, **__: [(view_of(p), lambda v: ~(v.isfinite() & (v >= 0)))],
}


class PlainMarks:
    def __init__(self):
        self.cuda = ctypes.CDLL("libcuda.so.1")
        self.write = self.cuda.cuStreamWriteValue32_v2
        self.write.argtypes = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32, ctypes.c_uint
        self.page = mmap.mmap(-1, mmap.PAGESIZE)
        self.landed = memoryview(self.page).cast("I")
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.page))
        self.slots, self.calls = {}, collections.defaultdict(collections.deque)
        self.numbers, self.thread = itertools.count(2, 2), threading.local()
        self.handles, self.mallocs = {}, None
        self.library = torch.library.Library("aten", "IMPL")
        torch.cuda.init()
        assert int(torch.cuda.cudart().cudaHostRegister(self.address, len(self.page), 0)) == 0
        torch.cuda.memory._record_memory_history("all", None, "python", max_entries=20_000)
        for name, rule in RULES.items():
            packet, _, overload = name.partition(".")
            inner = getattr(getattr(torch.ops.aten, packet), overload or "default")._handle
            wrapper = functools.partial(self.run, name, rule, inner)
            self.library.impl(name, wrapper, "BackendSelect", with_keyset=True)

    def run(self, name, rule, inner, keys, *args, **kwargs):
        nested = not args[0].is_cuda or getattr(self.thread, "inside", False)
        if nested or torch.cuda.is_current_stream_capturing():
            return inner.redispatch_boxed(keys & KEYS_BELOW, *args, **kwargs)
        stream, number = torch._C._cuda_getCurrentRawStream(0), next(self.numbers)
        slot = self.slots.setdefault((stream, threading.get_ident()), len(self.slots))
        calls = self.calls[slot]
        while len(calls) > 1 and calls[1].number <= self.landed[slot]:
            calls.popleft()
        stack, frame = [], sys._getframe().f_back
        while frame:
            stack.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        self.export_new_segments()
        calls.append(Call(number, name, rule(*args, **kwargs), stack, time.time_ns() // 1000))
        self.write(stream, self.address + 4 * slot, number, 0)
        self.thread.inside = True
        try:
            return inner.redispatch_boxed(keys & KEYS_BELOW, *args, **kwargs)
        finally:
            self.thread.inside = False
            self.write(stream, self.address + 4 * slot, number + 1, 0)

    def export_new_segments(self):
        mallocs = torch._C._cuda_memoryStats(0)["num_device_alloc"]
        if mallocs != self.mallocs:
            self.mallocs = mallocs
            for segment in torch.cuda.memory_snapshot(include_traces=False):
                handle = ctypes.create_string_buffer(64)
                if self.cuda.cuIpcGetMemHandle(handle, ctypes.c_uint64(segment["address"])) == 0:
                    self.handles[segment["address"]] = segment["total_size"], handle.raw.hex()
