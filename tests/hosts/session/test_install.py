import sys
import textwrap
import threading

import pytest
import torch
from support.faults import cuda, kill

import saferepr
from saferepr._base.state import session
from saferepr._watch.device.devices import Devices

FAULT = "x = torch.tensor([5]).cuda()\nx[x].item()\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"mode": "gaurd"}, "mode must be 'render', 'watch' or 'guard', not 'gaurd'"),
        ({"budget": -1}, "budget must be a number of bytes"),
        ({"budget": "2GB"}, "not '2GB'"),
        ({"budget": float("nan")}, "not nan"),
        ({"save": "run.fault"}, "save must be True or False"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(arguments, cause):
    with pytest.raises(saferepr.SafereprError, match=cause):
        saferepr.install(**arguments)
    assert session.settings.mode is None


def test_none_leaves_a_setting_and_a_with_block_restores_it():
    hook = sys.excepthook
    saferepr.install("render", budget=5)
    with saferepr.install("guard", save=False):
        saferepr.install()
        assert (session.settings.mode, session.settings.budget, session.settings.save) == (
            "guard",
            5,
            False,
        )
    assert (session.settings.mode, session.settings.budget, session.settings.save) == (
        "render",
        5,
        None,
    )
    assert sys.excepthook is hook


@pytest.mark.parametrize(
    ("variable", "given", "mode"),
    [("guard", None, "guard"), ("guard", "render", "render"), ("off", "guard", None)],
)
def test_the_environment_sets_the_mode_where_none_is_given(monkeypatch, variable, given, mode):
    monkeypatch.setenv("SAFEREPR", variable)
    saferepr.install(given)
    assert session.settings.mode == mode


@pytest.mark.cuda
def test_install_may_come_before_torch_is_imported(programs):
    done = programs.python(
        programs.write(FAULT, header="import saferepr\nsaferepr.install()\nimport torch\n")
    )
    assert done.err.index("AcceleratorError") < done.err.index("saferepr: index 5 is out of range")


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["watch", "guard"])
def test_an_error_that_leaves_a_with_block_is_still_reported(programs, mode):
    source = f"saferepr.uninstall()\nwith saferepr.install('{mode}'):\n"
    source += textwrap.indent(FAULT, "    ")
    assert programs.run(programs.write(source)).err.count("saferepr: index 5") == 1


@pytest.mark.cuda
def test_after_uninstall_torch_is_as_it_was():
    saferepr.install("guard")
    tensor = cuda([1])
    saferepr.uninstall()
    kill()
    with pytest.raises(RuntimeError, match="CUDA error"):
        repr(tensor)


@pytest.mark.cuda
def test_saving_can_be_turned_off(programs):
    done = programs.saferepr("run", programs.write("saferepr.install(save=False)\n" + FAULT))
    assert "saferepr: index 5" in done.err and not (programs.folder / "state").exists()


LEFT_EARLY = """
x = torch.tensor([{index}]).cuda()
with saferepr.install():
    torch.cuda._sleep(10**9)
    x[x]
"""


@pytest.mark.cuda
@pytest.mark.parametrize("ending", ["x.item()", ""])
def test_a_with_block_that_is_left_while_the_device_is_busy_still_reports(programs, ending):
    script = programs.write(LEFT_EARLY.format(index=5) + ending)
    done = programs.python(script, CUDARIG_BUSY_POLLS="4")
    assert done.err.count("saferepr: ") == done.err.count("saferepr: index 5") == 1, done.err
    assert len(list((programs.folder / "state").iterdir())) == 1


@pytest.mark.cuda
def test_once_that_device_has_caught_up_saferepr_is_quite_off():
    hook, stock = sys.excepthook, torch.Tensor.__repr__
    exec(LEFT_EARLY.format(index=0), {"torch": torch, "saferepr": saferepr})
    if tick := session.part(Devices).tick:
        tick.join(50)
    assert (sys.excepthook, torch.Tensor.__repr__, threading.active_count()) == (hook, stock, 1)


def test_where_watching_is_impossible_one_line_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", None)
    saferepr.install()
    saferepr.install("guard")
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("saferepr: watch and guard need") and "only the safe display" in line
