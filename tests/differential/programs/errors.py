"""Errors and warnings of the host have the same text and place, near Python's limits too."""

import sys
import threading
import traceback

import torch

x, ids = torch.ones(3, 3).cuda(), torch.tensor([0, 1]).cuda()


def show(call):
    try:
        print(call())
    except Exception as error:
        names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        print(type(error).__name__, error, names if sys.version_info >= (3, 11) else "")


def deep(levels):
    return deep(levels - 1) if levels else x[ids].shape


show(lambda: x.gather(3, ids))
show(lambda: x[ids, ids, ids])
show(lambda: x.index_select(0, ids.cpu()))
show(lambda: x[torch.tensor([1, 0, 1], dtype=torch.uint8).cuda()])
show(lambda: torch.normal(0.0, x[:0]))
show(lambda: x.scatter(0, ids[None], 2.5))
show(lambda: format(x, "d"))
show(lambda: torch.cuda.reset_accumulated_memory_stats(0))
show(threading.main_thread().start)
show(lambda: deep(sys.getrecursionlimit() - len(traceback.extract_stack()) - 14))
print("done")
