import functools
import importlib.util
import os
import shutil

import pytest
import torch
import torch._dynamo  # optimizers import it, which takes seconds: once is enough
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

from support import ON_RIG, forking  # noqa: E402
from support.programs import Programs  # noqa: E402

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
    if "SAFEREPR_RECORDER" not in os.environ:
        is_native = has_cuda() and forking.call(has_native_recorder)
        assert is_native or not os.environ.get("CI"), "`saferepr doctor` says why it is not built"
        os.environ["SAFEREPR_RECORDER"] = "native" if is_native else "python"


def pytest_addoption(parser):
    parser.addoption("--time-limit", type=int, default=600, help="seconds for each test")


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


@pytest.fixture(params=["marks at once", "marks late"])
def either_pace(request, monkeypatch):
    """An idle device's marks land at once, and a busy one's late. A GPU keeps its own pace."""
    monkeypatch.setenv("CUDARIG_LAG", "40" if request.param == "marks late" else "0")
