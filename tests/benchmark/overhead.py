"""Step time against stock. Each mode has processes of its own, and they take turns.

python overhead.py [--rounds N] [--processes N] [WORD...]  # only the work whose name holds a word
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import time

import torch
from workloads import ON_RIG, PACKAGES, WORKLOADS

MODES = ["stock", "watch, native", "watch, Python", "guard", "launch blocking"]
TURN_SECONDS = 0.05


def serve(mode):
    """Each line of input is a workload and a number of steps; the answer is seconds for each."""
    if mode.startswith(("watch", "guard")):
        import saferepr

        saferepr.install(mode.partition(",")[0])
    built = step = None
    for line in sys.stdin:
        name, _, steps = line.strip().rpartition("\t")
        if name != built:
            step = None
            torch.cuda.empty_cache()
            torch.manual_seed(0)
            built, step = name, WORKLOADS[name]()
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(int(steps)):
            step()
        torch.cuda.synchronize()
        print((time.perf_counter() - started) / int(steps), flush=True)


def start(mode):
    env = {
        "CUDA_LAUNCH_BLOCKING": str(int(mode == "launch blocking")),
        "SAFEREPR_RECORDER": "python" if "Python" in mode else "native",
        "TRANSFORMERS_VERBOSITY": "error",
        "PYTHONWARNINGS": "ignore",
    }
    env |= {"OMP_NUM_THREADS": "1"} if ON_RIG else {}
    command = [sys.executable, __file__, "--serve", mode]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | env, text=True, **pipes)


def turn(server, name, steps):
    print(f"{name}\t{steps}", file=server.stdin, flush=True)
    return float(server.stdout.readline())


def measure(servers, name, rounds):
    """Stock's step time, and for each other mode the median of its ratios within a round."""
    for _, server in servers:
        turn(server, name, 3)
    steps = max(1, round(TURN_SECONDS / turn(servers[0][1], name, 3)))
    times = {mode: [0] * rounds for mode in MODES}
    for number in range(rounds):
        for mode, server in servers[number % len(servers) :] + servers[: number % len(servers)]:
            times[mode][number] += turn(server, name, steps) * len(MODES) / len(servers)
    ratios = [[t / s for t, s in zip(times[m], times["stock"], strict=True)] for m in MODES[1:]]
    return statistics.median(times["stock"]), [statistics.median(each) for each in ratios]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--processes", type=int, default=1, help="for each mode")
    parser.add_argument("words", nargs="*")
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve)
    from saferepr._watch.recorder.active import build_native

    build_native(in_background=False)
    servers = [(mode, start(mode)) for mode in MODES * options.processes]
    print(f"| Work | {' | '.join(MODES)} |\n|{' --- |' * (1 + len(MODES))}")
    for name in WORKLOADS:
        if name in PACKAGES and not importlib.util.find_spec(PACKAGES[name]):
            print(f"| {name} | needs {PACKAGES[name]} |")
        elif not options.words or any(word in name for word in options.words):
            stock, ratios = measure(servers, name, options.rounds)
            cells = " | ".join(f"{ratio:.2f}" for ratio in ratios)
            print(f"| {name} | {stock * 1e3:.1f} ms | {cells} |", flush=True)
    for _, server in servers:
        server.communicate()


if __name__ == "__main__":
    main()
