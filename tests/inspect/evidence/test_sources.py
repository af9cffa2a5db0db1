import json
import os
import re
import subprocess
import zipfile

import pytest
import torch
from support.faults import (
    cuda,
    hold_up_the_device,
    kill,
    prepare_fault,
    prepare_opaque_fault,
    surface,
)

import saferepr

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("either_recorder", "either_pace")]


@pytest.fixture(autouse=True)
def watched():
    saferepr.install()


def test_a_healthy_device_and_the_cpu_are_live():
    assert saferepr.source(cuda([1])) == saferepr.source(torch.ones(1)) == "live"


def test_source_takes_only_a_tensor():
    with pytest.raises(saferepr.SafereprError, match="takes a tensor, not list"):
        saferepr.source([1])


def test_what_was_made_before_the_fault_is_rescued_and_what_came_after_is_uncomputed():
    fault, before = prepare_fault(), cuda([1.0, 2.0]) * 2
    result = fault()
    after = before + 1
    surface()
    sources = [saferepr.source(t) for t in (before, before[1:], result, after, after[1:])]
    assert sources == ["rescued", "rescued", "uncomputed", "uncomputed", "uncomputed"]
    assert saferepr.source(torch.ones(1)) == "live"


def test_leftovers_in_a_reused_block_are_never_shown():
    fault, secret = prepare_fault(), cuda([777.0, 777.0])
    address, other = secret.data_ptr(), cuda([1.0, 1.0])
    fault()
    del secret
    reused = [other * 2 for _ in range(8)]
    surface()
    assert address in [tensor.data_ptr() for tensor in reused]
    assert "777" not in repr(reused) and set(map(saferepr.source, reused)) == {"uncomputed"}


def test_a_later_write_never_happened_and_the_line_says_so():
    fault, counter = prepare_fault(), cuda([5])
    fault()
    counter += 1
    surface()
    assert repr(counter).endswith("written in place, later writes never happened) = [5]")


def test_what_the_culprit_writes_is_unsure():
    target, index, values = torch.zeros(4).cuda(), cuda([0, 9]), cuda([1.0, 2.0])
    hold_up_the_device()
    target.index_add_(0, index, values)
    surface()
    assert [saferepr.source(t) for t in (target, index, values)] == ["unsure", "rescued", "rescued"]


def test_a_view_made_through_dlpack_is_as_old_as_its_block():
    fault, before = prepare_fault(), torch.from_dlpack((cuda([1.0] * 8) * 3)[2:])
    fault()
    after = torch.from_dlpack((torch.ones(8, device="cuda") * 3)[2:])
    surface()
    assert (saferepr.source(before), saferepr.source(after)) == ("rescued", "uncomputed")


@pytest.mark.parametrize(
    ("view", "values"), [("z.conj().imag", "[-2.0, -4.0]"), ("z.conj()", "[1-2j, 3-4j]")]
)
def test_a_variable_whose_sign_is_a_flag_keeps_it(programs, view, values):
    script = programs.write(f"""
        def look(flagged, ids):
            offset = flagged[:1].sum().real.long()
            return (flagged, ids[offset * 0 + ids], torch.cuda.synchronize())
        z = torch.tensor([1 + 2j, 3 + 4j]).cuda()
        look({view}, torch.tensor([9]).cuda())
    """)
    programs.run(script)
    shown = programs.saferepr("show", programs.fault_file).out
    assert re.search(f"flagged .*at the fault\\) = {re.escape(values)}", shown), shown
    commands = "p flagged.tolist()\nq\n"
    replayed = programs.python("-m", "saferepr", "replay", "--pdb", "run.fault", stdin=commands)
    assert str(eval(values)) in replayed.out


def test_work_on_a_side_stream_is_not_vouched_for_by_the_culprits():
    side, table, good, bad = torch.cuda.Stream(), cuda([1.0]), cuda([0]), cuda([5])
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        marked = table[good]
        torch.cuda.synchronize()
        unmarked = table * 2
    hold_up_the_device()
    _ = marked, unmarked, table[bad]
    with torch.cuda.stream(side):
        later = table * 3
    surface()
    assert [*map(saferepr.source, (marked, unmarked, later))] == ["rescued", "unsure", "unsure"]
    with zipfile.ZipFile(saferepr.save("run.fault")) as archive:
        frames = json.loads(archive.read("manifest.json"))["frames"]
    [then] = [f["variables"] for f in frames if f["when"] == "culprit" and "side" in f["variables"]]
    assert "value at the fault" in then["marked"] and "unsure" in then["unmarked"]


STEPPED_CLOCK = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>
long seconds_ahead, is_coarse;
int clock_gettime(clockid_t clock, struct timespec *now) {
  int (*real)(clockid_t, struct timespec *) = dlsym(RTLD_NEXT, "clock_gettime");
  int status = real(clock, now);
  if (clock == CLOCK_REALTIME) now->tv_sec += seconds_ahead;
  if (clock == CLOCK_REALTIME && is_coarse) now->tv_nsec -= now->tv_nsec % 15600000;
  return status;
}
"""


@pytest.mark.needs("gcc")
def test_sources_do_not_depend_on_the_wall_clock(programs):
    compiler = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", "clock.so"]
    subprocess.run(compiler, input=STEPPED_CLOCK, text=True, check=True)
    script = programs.write("""
        import ctypes
        saferepr.install(save=False)
        clock, ids = ctypes.CDLL("./clock.so"), torch.tensor([9]).cuda()
        ahead, coarse = (ctypes.c_long.in_dll(clock, n) for n in ("seconds_ahead", "is_coarse"))
        ahead.value, coarse.value = 30, 1
        before = ids + 1
        torch.cuda._sleep(10**9)
        before[ids]
        ahead.value = -3000
        after = ids + 2
        print(saferepr.diagnose() and (saferepr.source(before), saferepr.source(after)))
    """)
    done = programs.python(script, LD_PRELOAD=f"./clock.so {os.environ.get('LD_PRELOAD', '')}")
    assert done.out == "('rescued', 'uncomputed')\n", done.err


def test_a_pinned_tensor_is_unsure():
    pinned = torch.ones(2).pin_memory()
    kill()
    assert saferepr.source(pinned) == "unsure"


def test_in_an_unknown_fault_only_what_precedes_the_last_mark_is_rescued():
    fault, old = prepare_opaque_fault(), cuda([1, 0])
    old[old]
    doubtful = old * 2
    fault()
    surface()
    assert (saferepr.source(old), saferepr.source(doubtful)) == ("rescued", "unsure")


def test_in_render_mode_nothing_was_prepared_and_the_line_says_so():
    saferepr.install("render")
    tensor = cuda([1])
    kill()
    assert saferepr.source(tensor) == "lost"
    assert "not prepared for rescue" in repr(tensor)
