"""From a wheel and from a git URL, in a clean environment outside the checkout."""

import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from support import ROOT
from support.debuggers import BOTH, debug, run_to_line

pytestmark = pytest.mark.slow

LEFT_OUT = ("saferepr", "_saferepr", "_editable", "cloudpickle", "platformdirs", "pip", "debugpy")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def clean_environment(folder):
    """Its Python. It borrows torch, whose gigabytes are not what is being tested."""
    run(sys.executable, "-m", "venv", folder)
    [packages] = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        is_there = (packages / entry.name).exists() or entry.name.startswith("setuptools")
        if not (entry.name.startswith(LEFT_OUT) or entry.suffix == ".pth" or is_there):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # by way of the sdist
    return next(folder.glob("*.whl"))


def test_the_wheel_has_its_licence_and_types_and_does_not_ask_for_torch(tmp_path):
    with zipfile.ZipFile(wheel(tmp_path)) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("METADATA"))).decode()
    assert "saferepr/py.typed" in names and any(name.endswith("licenses/LICENSE") for name in names)
    assert all(name.startswith("saferepr") for name in names)
    folders = ("saferepr/_watch/recorder/native", "saferepr/_inspect/picture/page")
    files = [file for folder in folders for file in (ROOT / folder).glob("*.*")]
    assert {file.relative_to(ROOT).as_posix() for file in files} <= set(names)
    required = [line for line in metadata.splitlines() if line.startswith("Requires-Dist")]
    assert required == ["Requires-Dist: cloudpickle>=3.0", "Requires-Dist: platformdirs>=3.0"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_runs_and_uninstalls_cleanly(programs, tmp_path, source):
    python = clean_environment(tmp_path / "env")
    package = wheel(tmp_path / "dist") if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(python, "-m", "pip", "install", package, "pydevd-pycharm==263.7307.50")
    assert "saferepr replay: reproduced" in run(python.with_name("saferepr"), "demo")

    script = programs.write("import torch\nx = torch.arange(2)\nprint(x)", header="")
    for debugger in BOTH:
        with debug(debugger, script, python=python) as session:
            _, frame = run_to_line(session, script, 3)
            assert session.locals(frame)["x"].value == "Tensor[2] int64 cpu = [0, 1]"
            assert str(tmp_path) in session.evaluate(frame, "saferepr.__file__").value

    run(python, "-m", "pip", "uninstall", "--yes", "saferepr")
    whole = (
        "import importlib.metadata as m, importlib.util as u, pydevd;"
        "print(all(f.locate().exists() for f in m.files('pydevd-pycharm')),"
        " u.find_spec('saferepr'))"
    )
    assert run(python, "-c", whole) == "True None\n"
