import sysconfig
from pathlib import Path

import pytest

TESTS = """
x, bad = torch.ones(3).cuda(), torch.tensor([7]).cuda()
def test_before():
    assert x.sum().item() == 3
def test_guilty():
    x[bad]
def test_after():
    assert x.sum().item() == 3
"""


def run(programs, *flags, source=TESTS, **header):
    script = programs.write(source, "test_model.py", **header)
    plugins = ["-p", "saferepr._hosts.pytest_plugin"]
    command = Path(sysconfig.get_path("scripts"), "pytest")
    starter = [command] if command.exists() else ["-m", "pytest"]
    return programs.python(*starter, *plugins, *flags, script, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


@pytest.mark.cuda
def test_the_report_goes_on_the_guilty_test_and_the_run_stops(programs):
    done = run(programs, "--saferepr")
    failure = done.out.partition("_ test_guilty _")[2]
    assert "saferepr: index 7 is out of range" in failure and "saferepr replay" in failure
    assert "called from" not in failure  # The user wrote none of the test's callers.
    assert "test_model.py::test_guilty killed the CUDA context" in done.out
    assert done.status == 1 and "1 failed, 1 passed" in done.out and "saferepr" not in done.err


@pytest.mark.cuda
def test_with_guard_the_run_goes_on(programs):
    done = run(programs, "--saferepr=guard")
    assert "BadOperandError: index 7" in done.out and "1 failed, 2 passed" in done.out
    assert "saferepr" not in done.err


@pytest.mark.cuda
def test_each_test_that_runs_out_of_memory_gets_its_holders_and_the_run_goes_on(programs):
    source = """
        import pytest
        @pytest.mark.parametrize("count", [2, 4])
        def test_greedy(count):
            kept = [torch.ones(1 << 18, device="cuda") for _ in range(count)]
            torch.empty(1 << 45, device="cuda")
    """
    done = run(programs, "--saferepr", source=source)
    assert "2 MiB  kept: 2 tensors" in done.out and "4 MiB  kept: 4 tensors" in done.out
    assert "pytest_runtestloop" not in done.out  # Its loop is no counter of the user's.
    assert "2 failed" in done.out and "stopped early" not in done.out and "saferepr" not in done.err


@pytest.mark.parametrize("flags", [[], ["--saferepr"]])
def test_a_test_that_stops_at_a_nan_gets_the_report_once(programs, flags):
    source = """
        def test_training():
            saferepr.install(nan=True, budget=0)
            optimizer = torch.optim.SGD([weight := nn.Parameter(torch.zeros(1))])
            weight.sqrt().backward()
            optimizer.step()
    """
    assert run(programs, *flags, source=source).out.count("gradients not finite in weight") == 1


def test_without_the_flag_it_does_nothing_and_imports_no_torch(programs):
    source = """
        import sys
        def test_nothing_is_loaded():
            assert "saferepr._hosts.pytest_plugin" in sys.modules
            assert {"torch", "saferepr._hosts.session.installation"}.isdisjoint(sys.modules)
    """
    done = programs.python("-m", "pytest", programs.write(source, "test_plain.py", header=""))
    assert done.status == 0, done.out
