"""Runs the samples in torch's wheel under stock torch and under each recorder, and compares them.

Arguments choose among the tables. An entry that stock itself cannot run twice alike is left out.
"""

import functools
import hashlib
import itertools
import os
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import forking

SAMPLES, ENTRIES_PER_PROCESS, SECONDS = 6, 20, 300
RECORDERS = ("native", "python")


def digest(value):
    if not isinstance(value, torch.Tensor):
        return re.sub("0x[0-9a-f]+", "", repr(value))
    dense = value.detach().to_dense().resolve_conj().resolve_neg().cpu().contiguous()
    data = bytes(dense.flatten().clone().view(torch.uint8).untyped_storage())
    return value.shape, value.dtype, value.requires_grad, hashlib.sha256(data).hexdigest()


def with_gradients(result, inputs):
    outputs = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.requires_grad]
    inputs = [t for t in tree_leaves(inputs) if isinstance(t, torch.Tensor) and t.requires_grad]
    ones = [torch.ones_like(output) for output in outputs]
    return result, outputs and torch.autograd.grad(outputs, inputs, ones, allow_unused=True)


def of_operator(info):
    dtype = next(filter(info.supported_dtypes("cuda").__contains__, (torch.float32, torch.long)))
    requires_grad = info.supports_autograd and dtype.is_floating_point
    for sample in info.sample_inputs("cuda", dtype, requires_grad=requires_grad):
        inputs = sample.input, *sample.args
        yield lambda s=sample, a=inputs: with_gradients(info(*a, **s.kwargs), a)


def of_module(info):
    def run(sample):
        made, given = sample.constructor_input, sample.forward_input
        module = info.module_cls(*made.args, **made.kwargs).cuda()
        result = module(*given.args, **given.kwargs)
        return with_gradients(result, [*given.args, *module.parameters()])

    options = {"device": "cuda", "dtype": torch.float32, "requires_grad": True, "training": True}
    return (functools.partial(run, each) for each in info.module_inputs_func(info, **options))


def of_optimizer(info):
    def run(sample):
        model, ids = torch.nn.Embedding(4, 3).cuda(), torch.tensor([1, 2]).cuda()
        optimizer = info.optim_cls(model.parameters(), **sample.kwargs)

        def closure():
            optimizer.zero_grad()
            (loss := model(ids).square().sum()).backward()
            return loss

        return [optimizer.step(closure) for _ in range(3)], model.weight, optimizer.state_dict()

    return (functools.partial(run, each) for each in info.optim_inputs_func(device="cuda"))


def load_tables():
    # Their import asks about devices, which must not start CUDA in the process that forks.
    is_available, torch.cuda.is_available = torch.cuda.is_available, lambda: False
    from torch.testing._internal import common_methods_invocations as operators
    from torch.testing._internal import common_modules, common_optimizers, custom_op_db

    torch.cuda.is_available = is_available
    return {
        "op_db": (operators.op_db, of_operator),
        "module_db": (common_modules.module_db, of_module),
        "optim_db": (common_optimizers.optim_db, of_optimizer),
        "custom_op_db": (custom_op_db.custom_op_db, of_operator),
    }


def outcome(call):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            result = "gave", [*map(digest, tree_leaves(call()))]
        except Exception as error:
            result = "raised", type(error).__name__, digest(str(error))
    return result, [(each.filename, each.lineno, str(each.message)) for each in warned]


def outcomes(table, places, side):
    if side in RECORDERS:
        import saferepr
        from saferepr._watch.recorder import active

        os.environ |= {"SAFEREPR_RECORDER": side, "SAFEREPR_DEBUG": "1"}
        saferepr.install(save=False)
        torch.cuda.init()
        assert (active.choose() is None) == (side == "native"), "run `saferepr doctor` first"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    entries, calls_of = TABLES[table]
    found = []
    for place in places:
        torch.manual_seed(0)
        try:
            calls = [*itertools.islice(calls_of(entries[place]), SAMPLES)]
        except Exception:
            calls = []
        found.append([*map(outcome, calls)])
        torch.cuda.synchronize()  # An entry that kills the device must not spoil the next.
    return found


def compare(table, places):
    """The number of samples that were compared, and the entries that differ or were left out."""

    def run(side):
        try:
            return forking.call(lambda: outcomes(table, places, side), SECONDS)
        except ChildProcessError:
            return None

    names = [
        getattr(TABLES[table][0][place], "full_name", None) or TABLES[table][0][place].name
        for place in places
    ]
    if (stock := run("stock")) is None:
        if len(places) == 1:
            return 0, [], names
        halves = [compare(table, half) for half in (places[::2], places[1::2])]
        return tuple(first + second for first, second in zip(*halves, strict=True))
    watched = {side: run(side) or [None] * len(places) for side in RECORDERS}
    differs = [
        n for n in range(len(places)) if any(each[n] != stock[n] for each in watched.values())
    ]
    again = run("stock") if differs else stock
    left_out = [n for n in range(len(places)) if again[n] != stock[n] or "empty" in names[n]]
    compared = sum(
        result[0] == "gave"
        for n, found in enumerate(stock)
        if n not in left_out
        for result, _ in found
    )
    return compared, [names[n] for n in differs if n not in left_out], [names[n] for n in left_out]


def build_recorder():
    from saferepr._watch.recorder import active

    active.build_native(in_background=False)


if __name__ == "__main__":
    forking.call(build_recorder)
    TABLES, has_failed = load_tables(), False
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        for table in sys.argv[1:] or TABLES:
            places = range(len(TABLES[table][0]))
            parts = [places[at : at + ENTRIES_PER_PROCESS] for at in places[::ENTRIES_PER_PROCESS]]
            counts, differing, left_out = zip(
                *pool.map(compare, [table] * len(parts), parts), strict=True
            )
            differing, left_out = ([*itertools.chain(*each)] for each in (differing, left_out))
            print(f"{table}: {len(places)} entries, {sum(counts)} samples that give a result")
            print(f"  left out: {left_out}\n  different: {differing}", flush=True)
            has_failed |= bool(differing) or not sum(counts)
    sys.exit(has_failed)
