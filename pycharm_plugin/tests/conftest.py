import os
import shutil
import site
import subprocess
import venv
from pathlib import Path

import pytest
from ide import Ide
from make_bundle import HERE, version
from make_zip import DIST, STUBS, compile_java

AWKWARD = 'it\'s a "папка" 目录 \\n & <b> 𝛑'


@pytest.fixture(scope="session")
def plugin(tmp_path_factory):
    """The built zip, installed."""
    folder = tmp_path_factory.mktemp("plugins") / AWKWARD
    shutil.unpack_archive(DIST / f"saferepr-{version()}.zip", folder)
    assert os.listdir(folder) == ["saferepr"]
    return folder / "saferepr"


@pytest.fixture(scope="session")
def class_path(tmp_path_factory):
    host = tmp_path_factory.mktemp("host")
    compile_java(HERE / "tests" / "host", host, STUBS)
    return f"{host}{os.pathsep}{STUBS}"


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """An interpreter with this one's torch, but without saferepr or its dependencies."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/python*/site-packages")
    hidden = ("saferepr", "cloudpickle", "platformdirs")
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if entry.suffix != ".pth" and not entry.name.startswith(hidden):
            (packages / entry.name).symlink_to(entry)
    python = folder / "bin" / "python"
    for name in hidden:
        done = subprocess.run([python, "-c", f"import {name}"], cwd=folder, capture_output=True)
        assert b"ModuleNotFoundError" in done.stderr
    return python


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The user's folder. Temporary files get an awkward path too."""
    assert "CUDARIG_KERNELS" in os.environ, "needs the rig: run pycharm_plugin/check"
    folder = tmp_path / AWKWARD
    (folder / "tmp").mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(folder / "tmp"))
    monkeypatch.setenv("SAFEREPR_DIR", str(tmp_path / "state"))
    monkeypatch.delenv("SAFEREPR", raising=False)
    return folder


@pytest.fixture
def ide(class_path, plugin, project):
    started = Ide(class_path, plugin)
    yield started
    started.close()
    assert started.host.seen("violation") == []
