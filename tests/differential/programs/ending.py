"""What a script leaves open is finalized at exit, whatever of it saferepr has seen."""

import atexit
import collections
import contextlib
import os
import sys
import threading

import torch


class Farewell:
    def __init__(self, name):
        self.line = f"{name} was finalized\n".encode()

    def __del__(self, write=os.write):
        write(1, self.line)


class Net(torch.nn.Embedding):
    def forward(self, pair):
        return super().forward(pair.ids)


class Pair(collections.namedtuple("Pair", "ids step")):
    def label(self):
        return log.name


def own_hook(*details):
    print(*details, file=log)


def main():
    local = Farewell("a local")  # noqa: F841
    optimizer = torch.optim.Adam([{"params": net.parameters(), "rule": lambda: log}])
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    for step in range(3):
        loss = net(Pair(torch.tensor([step]).cuda(), step)).sum()
        loss.backward()
        optimizer.step(), schedule.step()
        print(step, loss.item(), file=log)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    print("threads:", threading.active_count())
    print("done", flush=True)
    sys.exit(3)


torch.manual_seed(0)
log, net, farewell = open("results.csv", "w"), Net(10, 2).cuda(), Farewell("a global")  # noqa: SIM115
sys.excepthook = own_hook
atexit.register(print, "the exit hook ran", flush=True)
main()
