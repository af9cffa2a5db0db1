"""Where stock torch goes on or ends, so does it with saferepr."""

import signal
import subprocess

import pytest

from saferepr._hosts.session import abort_hook

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("either_recorder")]


def test_a_child_forked_beside_a_busy_thread_ends(programs):
    script = programs.write("""
        import os, signal, threading
        x, stop = torch.tensor([0]).cuda(), threading.Event()
        def step():
            [x + 1 for _ in range(20)], x[x], repr(x)
        def work():
            while not stop.is_set():
                step()
        step()  # A fork in the midst of torch's one-time set-up hangs without saferepr too.
        (thread := threading.Thread(target=work)).start()
        signal.alarm(50)
        for _ in range(40):
            if not (child := os.fork()):
                saferepr.describe(torch.ones(1)[[0]])
                os._exit(0)
            os.waitpid(child, 0)
        stop.set()
    """)
    assert programs.run(script).status == 0


@pytest.mark.rig
def test_a_forked_child_calls_nothing_of_cudas(programs):
    script = programs.write("""
        import cudarig, os, threading, time
        entered = []
        for name in ("_cuda_memoryStats", "_cuda_record_memory_history", "_cuda_isHistoryEnabled"):
            def noting(*args, name=name, original=getattr(torch._C, name), **kwargs):
                entered.append((name, os.getpid()))
                return original(*args, **kwargs)
            setattr(torch._C, name, noting)
        x = torch.tensor([0]).cuda()
        x[x]
        print(len(set(entered)), flush=True)
        os.register_at_fork(before=cudarig.reset_counts)
        if not (child := os.fork()):
            before = cudarig.calls()
            saferepr.describe(torch.ones(1)[[0]]), saferepr.diagnose(), saferepr.uninstall()
            has_entered = os.getpid() in dict(entered).values()
            print(cudarig.calls() == before, has_entered, threading.active_count())
            os._exit(0)
        os.waitpid(child, 0)
    """)
    assert programs.run(script).out == "3\nTrue False 1\n"


POOL = """
import ctypes, signal, threading, time
x, stop = torch.tensor([0]).cuda(), threading.Event()
driver = ctypes.CDLL("libcuda.so.1")

@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
def allocate(size, device, stream):
    driver.cuMemAlloc_v2(ctypes.byref(address := ctypes.c_uint64()), ctypes.c_size_t(size))
    time.sleep(0.01)
    return address.value

free = ctypes.CFUNCTYPE(None)(print)
functions = (ctypes.cast(function, ctypes.c_void_p).value for function in (allocate, free))
{before}
pool = torch.cuda.MemPool(allocator := torch._C._cuda_customAllocator(*functions))
{after}
def index():
    while not stop.is_set():
        x[x]
(thread := threading.Thread(target={beside})).start()
signal.alarm(40)
with torch.cuda.use_mem_pool(pool):
    kept = [torch.empty(12 << 20, dtype=torch.uint8, device="cuda") for _ in range(60)]
stop.set(), thread.join()
try:
    x[x + 4].tolist()
except RuntimeError:
    print(saferepr.diagnose().to_dict()["value"], saferepr.source(x), flush=True)
import os; os._exit(0)
"""


@pytest.mark.parametrize(("installed", "beside"), [("before", "int"), ("after", "index")])
def test_a_memory_pool_that_calls_python_does_not_deadlock(programs, installed, beside):
    steps = {"before": "", "after": "", installed: "saferepr.install(save=False)"}
    done = programs.python(programs.write(POOL.format(beside=beside, **steps)))
    assert (done.status, done.out) == (0, "4 rescued\n"), done.err


WATCHDOG = """
#include <stdexcept>
#include <thread>
#include <unistd.h>
extern "C" void hang() {
  std::thread([] { throw std::runtime_error("watchdog"); }).detach();
  for (;;) pause();
}
"""


@pytest.mark.parametrize("gil", ["released", "held"])
@pytest.mark.needs("g++")
def test_an_abort_in_another_thread_ends_the_process(programs, monkeypatch, gil):
    if gil == "held":
        monkeypatch.setattr(abort_hook, "_SECONDS_FOR_THE_GIL", 2)
    compiler = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", "hang.so"]
    subprocess.run(compiler, input=WATCHDOG, text=True, check=True)
    script = programs.write(f"""
        import ctypes, signal
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        x = torch.tensor([5]).cuda()
        library = ctypes.{"CDLL" if gil == "released" else "PyDLL"}("./hang.so")
        x[x]
        library.hang()
    """)
    done = programs.run(script)
    assert done.status == -signal.SIGABRT
    assert ("saferepr: index 5" in done.err and "watchdog" in done.err) == (gil == "released")
