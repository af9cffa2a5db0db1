"""Where an export may erase memory, none is made."""

import re

import pytest
import torch
from support import wsl
from support.debuggers import BOTH, debug, run_to_uncaught
from support.faults import cuda, surface

import saferepr

pytestmark = [pytest.mark.cuda, pytest.mark.rig]


@pytest.fixture(autouse=True)
def on_wsl(monkeypatch, tmp_path):
    wsl.pretend(monkeypatch, tmp_path)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("expandable", [False, True])
def test_nothing_is_exported_and_the_culprit_is_still_named(expandable):
    import cudarig

    torch.cuda.memory._set_allocator_settings(f"expandable_segments:{expandable}")
    saferepr.install()
    table, good, bad = cuda([4.0, 5.0]), cuda([1]), cuda([7])
    assert table[good].tolist() == [5] and "[4., 5.]" in repr(table)
    table[bad]
    assert saferepr.diagnose(surface()).to_dict()["value"] == 7
    assert (saferepr.source(bad), saferepr.source(table)) == ("witnessed", "lost")
    assert "rescue is off on Windows and WSL" in repr(table) and "guard mode" in repr(table)
    assert not [name for name in cudarig.calls() if "Ipc" in name or "Export" in name]


def test_windows_is_treated_alike(monkeypatch):
    from saferepr._base.platform import may_export_memory

    monkeypatch.setattr("os.path.exists", lambda path: False)
    assert may_export_memory()
    monkeypatch.setattr("sys.platform", "win32")
    assert not may_export_memory()


@pytest.mark.parametrize("debugger", BOTH)
def test_a_debug_session_uses_guard_so_that_every_tensor_shows(programs, debugger):
    source = "table, ids = torch.ones(2).cuda(), torch.tensor([7]).cuda()\ntable[ids].tolist()"
    script = programs.write(source, header="import torch\n")
    with debug(debugger, script) as session:
        variables = session.locals(run_to_uncaught(session, script)[1])
        assert variables["table"].value == "Tensor[2] float32 cuda:0 = [1.0, 1.0]"
        assert "index 7" in variables["CUDA fault"].value
    with debug(debugger, script, env={"SAFEREPR": "watch"}) as session:
        assert "device lost" in session.locals(run_to_uncaught(session, script)[1])["table"].value


@pytest.mark.parametrize(("wipes", "verb"), [("1", "erased"), ("0", "kept")])
def test_the_doctor_tries_an_export_in_its_own_process(programs, wipes, verb):
    done = programs.saferepr("doctor", CUDARIG_EXPORT_WIPES=wipes, TORCHDYNAMO_DISABLE="1")
    assert "not tested: torch.compile is switched off" in done.out
    assert re.search(f"rescue +not tested: it is off .* a trial export {verb} the", done.out)
    assert done.status == 0 and re.search("marks +ok", done.out), done.out
