import pytest
from support import ON_RIG

# On the rig, Inductor's autotuner would take minutes to run each candidate hundreds of times.
QUICK = """
from torch._inductor.runtime.benchmarking import benchmarker
type(benchmarker).benchmark_gpu = lambda self, call, *_, **__: (call(), 1.0)[1]
"""


@pytest.fixture(autouse=True)
def compilers(monkeypatch, tmp_path):
    """The tests of one run share the caches, so most of them meet a graph that was cached."""
    shared = tmp_path.parent / "compiled"
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(shared / "inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(shared / "triton"))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    (tmp_path / "quick.py").write_text(QUICK if ON_RIG else "")
