import compileall
import functools
import gc
import importlib.util
import os
import shutil
import zlib

import pytest
import torch
import torch._dynamo  # optimizers import it, which takes seconds: once is enough
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

from support import ON_RIG, ROOT, forking  # noqa: E402
from support.programs import Programs  # noqa: E402

PACES = ["marks at once", "marks late"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@functools.cache
def has_cuda():
    """Asked in a fork: a process that has touched CUDA cannot hand it to its children."""
    return forking.call(torch.cuda.is_available)


def has_native_recorder():
    from saferepr._watch.recorder import active

    active.build_native(in_background=False)
    return active.choose() is None


def pytest_sessionstart(session):
    """The tests use the native recorder, unless it cannot be built or the other is asked for."""
    # Where Python is told to write no bytecode, every fork would compile what it imports anew.
    for folder in ("saferepr", "tests/cudarig/python"):
        compileall.compile_dir(ROOT / folder, quiet=2)
    if "SAFEREPR_RECORDER" not in os.environ:
        is_native = has_cuda() and forking.call(has_native_recorder)
        assert is_native or not os.environ.get("CI"), "`saferepr doctor` says why it is not built"
        os.environ["SAFEREPR_RECORDER"] = "native" if is_native else "python"


def pytest_addoption(parser):
    parser.addoption("--time-limit", type=int, default=600, help="seconds for each test")
    parser.addoption("--every-pace", action="store_true", help="each recorder at both paces")


def pytest_collection_modifyitems(config, items):
    """A test of either recorder at either pace gives each recorder one pace, chosen by its name."""
    if config.getoption("every_pace"):
        return
    runs = {item: item.callspec.params for item in items if hasattr(item, "callspec")}
    has_both = {i.function for i, run in runs.items() if run.get("either_pace") == PACES[0]}

    def is_spare(item):
        run = runs.get(item, {})
        if "either_recorder" not in run or item.function not in has_both:
            return False
        turn = zlib.crc32(item.originalname.encode()) + (run["either_recorder"] == "native")
        return run["either_pace"] != PACES[turn % 2]

    config.hook.pytest_deselected(items=[item for item in items if is_spare(item)])
    items[:] = [item for item in items if not is_spare(item)]


def pytest_collection_finish(session):
    gc.freeze()  # Otherwise a collection in a fork would copy every page of torch's objects.


def pytest_runtest_setup(item):
    if item.get_closest_marker("rig") and not ON_RIG:
        pytest.skip("needs the rig's switches: run through tests/cudarig/run, without a GPU")
    if item.get_closest_marker("native") and os.environ["SAFEREPR_RECORDER"] != "native":
        pytest.skip("needs the native recorder")
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    if item.get_closest_marker("cuda") and not has_cuda():
        stop("needs a GPU, or the rig: run through tests/cudarig/run")
    for name in (name for marker in item.iter_markers("needs") for name in marker.args):
        if not (importlib.util.find_spec(name) or shutil.which(name)):
            stop(f"needs {name}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """A fault kills its process's CUDA context, so each test has a process of its own."""
    return forking.run_test(item, nextitem, item.config.getoption("time_limit"))


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("SAFEREPR_DEBUG", "1")
    monkeypatch.setenv("SAFEREPR_DIR", str(tmp_path / "state"))
    monkeypatch.delenv("SAFEREPR", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def programs(tmp_path):
    return Programs(tmp_path)


@pytest.fixture(params=[pytest.param("native", marks=pytest.mark.native), "python"])
def either_recorder(request, monkeypatch):
    monkeypatch.setenv("SAFEREPR_RECORDER", request.param)


@pytest.fixture(params=PACES)
def either_pace(request, monkeypatch):
    """An idle device's marks land at once, and a busy one's late. A GPU keeps its own pace."""
    monkeypatch.setenv("CUDARIG_LAG", "40" if request.param == "marks late" else "0")
