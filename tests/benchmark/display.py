"""The cost of showing tensors, healthy and dead; of rescue; and of `import saferepr`."""

import contextlib
import importlib.util
import math
import statistics
import subprocess
import sys
import time

import torch

import saferepr
from saferepr._base.state import Attendants, session

SIZES = [10**3, 10**5, 10**7, 10**8]
RESCUED_BYTES = 1 << 30


def seconds(call, repeats=1):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def resident(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))


def import_seconds():
    source = "import time; t = time.perf_counter(); import saferepr; print(time.perf_counter() - t)"
    runs = [subprocess.check_output([sys.executable, "-c", source]) for _ in range(9)]
    return statistics.median(map(float, runs))


def lovely_seconds(tensor):
    if not importlib.util.find_spec("lovely_tensors"):
        return math.nan
    from lovely_tensors import lovely

    return seconds(lambda: repr(lovely(tensor)), 3)


def main():
    saferepr.install(save=False)
    session.part(Attendants).add(main)  # A report in the background would spoil the figures.
    tensors = [torch.randn(size, device="cuda") for size in SIZES]
    many = [torch.randn(64, 64, device="cuda") for _ in range(200)]
    weights = [torch.ones(RESCUED_BYTES // 4 // 64, device="cuda") for _ in range(64)]
    shows = [(saferepr.describe, 99), (repr, 5)]
    rows = [[seconds(lambda s=show, t=t: s(t), n) for show, n in shows] for t in tensors]
    rows = [[*row, lovely_seconds(tensor)] for row, tensor in zip(rows, tensors, strict=True)]

    with contextlib.suppress(RuntimeError):
        tensors[0][torch.tensor([SIZES[0]]).cuda()]
    first = seconds(lambda: saferepr.describe(many[0]))
    assert saferepr.source(many[0]) == "rescued"
    print("| Elements | `describe` | torch's `repr` | lovely-tensors | `describe`, dead |")
    print("| --- | --- | --- | --- | --- |")
    for size, tensor, row in zip(SIZES, tensors, rows, strict=True):
        row.append(seconds(lambda t=tensor: saferepr.describe(t), 99))
        print(f"| {size:,} | {' | '.join(f'{cell * 1e3:.2f} ms' for cell in row)} |")

    listing = seconds(lambda: [saferepr.describe(tensor) for tensor in many])
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before, kept = resident("VmRSS"), []
    rescue = seconds(lambda: kept.append(saferepr.recover(weights)))
    growth = (resident("VmHWM") - before) / RESCUED_BYTES
    copying = seconds(lambda: [tensor.clone() for tensor in kept[0]])
    kept.clear()
    again = seconds(lambda: saferepr.recover(weights), 5)
    print("\n| Measure | Result |\n| --- | --- |")
    print(f"| The first dead tensor, which starts the reader | {first * 1e3:.0f} ms |")
    print(f"| 200 dead tensors after that | {listing * 1e3:.0f} ms |")
    print(f"| `recover` of 1 GiB, the first time | {RESCUED_BYTES / rescue / 1e9:.1f} GB/s |")
    print(f"| A plain copy of its result | {RESCUED_BYTES / copying / 1e9:.1f} GB/s |")
    print(f"| `recover` of 1 GiB, again | {RESCUED_BYTES / again / 1e9:.1f} GB/s |")
    print(f"| Peak memory of `recover`, against the result | {growth:.2f} |")
    print(f"| `import saferepr` | {import_seconds() * 1e3:.1f} ms |")
    saferepr.uninstall()


if __name__ == "__main__":
    main()
