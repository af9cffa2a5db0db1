"""A small overrun lands in a neighbour and does not fault, so the bad offsets here are huge."""

import contextlib
import importlib
import re
import subprocess
from pathlib import Path

import pytest
import torch
from support import ON_RIG
from support.programs import marked, place

import saferepr
from saferepr._watch.recorder import custom_operators
from saferepr._watch.recorder.native.build import compiler_flags

pytestmark = pytest.mark.cuda

GPU = "gpu = lambda *values: torch.tensor(values).cuda()\n"
TRITON = f"""{GPU}
import triton, triton.language as tl

@triton.jit
def fetch(table, rows, D: tl.constexpr):
    return tl.load(table + rows[:, None] * D + tl.arange(0, D)[None, :])  # LOAD

@triton.jit(debug=True)
def lookup(out, table, ids, D: tl.constexpr, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    rows = tl.load(ids + i)
    tl.device_assert(rows != -1, "no padding")  # ASSERT
    tl.store(out + i, tl.sum(fetch(table, rows, D), 1))

def embed(table, ids):
    out = torch.empty(len(ids), device="cuda")
    lookup[lambda meta: (len(ids) // meta["B"],)](out, table, ids, D=8, B=2)  # CULPRIT
    return out

table = torch.ones(1000, 8).cuda()
assert embed(table, gpu(1, 2, 3, 4)).tolist() == [8] * 4
"""
LOOP = """
batches = [gpu(1, 2, 3, 4), gpu(1, 2, 1420, BAD), gpu(1, 2, 3, 4)]
for step, ids in enumerate(batches):
    out = embed(table, ids)
out.tolist()
"""


@pytest.fixture
def extension(tmp_path):
    """The start of a program that has `poke(out, at)`."""
    runtime = ["-cudart", "none"] if ON_RIG else []
    flags = ["-shared", "-Xcompiler", "-fPIC", "-arch=compute_75", "-Xfatbin", "-compress=false"]
    source, library = Path(__file__).with_name("poke.cu"), tmp_path / "poke.so"
    subprocess.run(["nvcc", *flags, *runtime, source, "-o", library], check=True)
    return f"""{GPU}
import ctypes
def poke(out, at):
    pointers = (ctypes.c_void_p(each.data_ptr()) for each in (out, at))
    ctypes.CDLL({str(library)!r}).poke(*pointers, len(at))
"""


@pytest.mark.needs("triton")
@pytest.mark.parametrize(
    ("bad", "line", "message"),
    [
        (2**33, "LOAD", "load at table[11360], which has 8000 elements; program (1, 0, 0)"),
        (-1, "ASSERT", "the assertion fails: no padding"),
    ],
)
def test_a_triton_kernel_is_named_and_its_replay_finds_its_own_line(programs, bad, line, message):
    script = programs.write(TRITON + LOOP.replace("BAD", str(bad)))
    done, found = programs.run(script), programs.diagnosis()
    assert (found["kind"], found["kernel"]) == ("kernel-fault", "lookup"), done.err
    assert (place(found["user"]), found["counters"]) == (marked(script), {"step": 1})
    assert f"= [1, 2, 1420, {bad}]" in done.err and "argument  D = 8" in done.err
    replay = programs.replay()
    assert (replay["outcome"], replay["error"]["message"]) == ("reproduced", message), replay
    assert place(replay["error"]["stack"][-1]) == marked(script, line)


@pytest.mark.rig
@pytest.mark.needs("triton")
def test_no_kernel_is_named_while_another_stream_is_in_mid_call(programs):
    script = programs.write(f"""{TRITON}
@torch.library.custom_op("demo::overlap", mutates_args=())
def overlap(ids: torch.Tensor) -> torch.Tensor:
    with torch.cuda.stream(torch.cuda.Stream()):
        return embed(table, ids)

overlap(gpu(1, 2**33)).tolist()
""")
    assert programs.diagnose(script)["kind"] == "unknown"


@pytest.mark.needs("nvcc")
@pytest.mark.parametrize("bad", [-1, 2**33])
def test_a_custom_operator_is_named_with_its_arguments(programs, extension, bad):
    script = programs.write(f"""{extension}
torch.library.define("demo::poke", "(Tensor(a!) out, Tensor at) -> ()")
torch.library.impl("demo::poke", "cuda", poke)
out = torch.zeros(4).cuda()
torch.ops.demo.poke(out, gpu(1, 3))
assert out.tolist() == [0, 1, 0, 1]
torch.ops.demo.poke(out, gpu(1, {bad}))  # CULPRIT
out.tolist()
""")
    done, found = programs.run(script), programs.diagnosis()
    assert (found["kind"], found["kernel"]) == ("kernel-fault", "demo::poke"), done.err
    assert place(found["user"]) == marked(script) and f"= [1, {bad}]" in done.err
    assert "the fault interrupted a write to it" in done.err


@pytest.mark.rig
@pytest.mark.needs("triton")
def test_the_autotuner_times_no_marks_and_its_fault_is_still_named(programs):
    script = programs.write(f"""{TRITON}
import cudarig
def bench(launch, quantiles):
    launch()  # WARM-UP
    cudarig.reset_counts()
    launch(), launch()
    print(cudarig.counts()["mark"])
    return [1.0] * 3

configs = [triton.Config({{"B": size}}) for size in (2, 4)]
for ids in (gpu(1, 2, 3, 4), gpu(1, 2, 3, -1)):
    tuned = triton.autotune(configs, key=[], do_bench=bench)(lookup)
    tuned[lambda meta: (4 // meta["B"],)](table[0], table, ids, D=8)
    table.tolist()
""")
    done, found = programs.run(script), programs.diagnosis()
    assert done.out.split()[:2] == ["0", "0"]
    assert (found["kernel"], place(found["user"])) == ("lookup", marked(script, "WARM-UP"))


@pytest.mark.needs("g++")
def test_a_cpp_operator_keeps_the_undefined_tensors_among_its_results(tmp_path):
    source, library = Path(__file__).with_name("undefined.cpp"), tmp_path / "undefined.so"
    linking = [f"-L{Path(torch.__file__).parent / 'lib'}", "-ltorch_cpu", "-lc10", "-o", library]
    subprocess.run(["g++", *compiler_flags(), "-O0", "-shared", source, *linking], check=True)
    saferepr.install()
    gradient = torch.ones(2).cuda()
    torch.ops.load_library(library)
    first, second = torch.ops.demo.backward(gradient)
    assert first is gradient and second is None


def test_none_of_torchs_own_operators_is_taken_for_the_users():
    for name in ("torch._inductor.lowering", "torch.distributed.fsdp", "torch._native"):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    namespaces = {name.partition("::")[0] for name in torch._C._dispatch_get_all_op_names()}
    assert (
        namespaces - custom_operators.TORCHS_OWN == set()
        and "_native" in custom_operators.TORCHS_OWN
    )


def test_a_bad_index_inside_a_custom_operator_is_still_the_culprit(programs):
    script = programs.write(f"""{GPU}
@torch.library.custom_op("demo::look", mutates_args=())
def look(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return table[ids]  # CULPRIT

assert look(torch.ones(3), torch.tensor([1])).item() == 1
look(gpu(1.0), gpu(7)).item()
""")
    found = programs.diagnose(script)
    assert (found["value"], place(found["user"])) == (7, marked(script))


def test_a_graphs_replay_is_named_and_its_output_is_not_passed_off_as_computed(programs):
    script = programs.write(f"""{GPU}
ids, table, graph = gpu(1, 2), torch.arange(10.0).cuda(), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = table[ids] * 2
graph.replay()
assert out.tolist() == [2, 4]
ids.copy_(gpu(1, 77))
try:
    graph.replay()  # CULPRIT
    out.tolist()
finally:
    print(saferepr.source(out), saferepr.recover(ids).tolist())
""")
    done, found = programs.run(script), programs.diagnosis()
    assert (found["kind"], found["kernel"]) == ("kernel-fault", "CUDAGraph"), done.err
    assert place(found["user"]) == marked(script) and done.out == "unsure [1, 77]\n"
    assert programs.replay()["outcome"] == "unsupported"


@pytest.mark.needs("nvcc")
def test_an_extension_is_unknown_with_the_lines_between_and_the_next_command(programs, extension):
    script = programs.write(f"""{extension}
out, good, bad = torch.zeros(4).cuda(), gpu(1), gpu(-1)
out[good]
poke(out, bad)
out.tolist()
""")
    done = programs.python("-m", "saferepr", "run", script.name, "--name", "a b")
    assert "the culprit is unknown" in done.err and ": poke(out, bad)\n" in done.err
    assert re.search(
        r"CUDA_LAUNCH_BLOCKING=1 python\S* -m saferepr run train.py --name 'a b'", done.err
    )
