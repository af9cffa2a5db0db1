import importlib
import runpy
import sys

from saferepr._base.places import Location
from saferepr._base.running_code import remember_sources


def quoted(file):
    return Location(str(file), 2, "f").text.strip()


def write(file, number):
    file.write_text(f"def f():\n    return {number}\n")


def test_a_line_is_quoted_as_it_runs_or_not_at_all(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write(early := tmp_path / "early.py", 1), write(late := tmp_path / "late.py", 1)
    module = importlib.import_module("early")
    remember_sources()
    importlib.import_module("late")
    write(early, 22), write(late, 22)
    remember_sources()
    assert (quoted(early), quoted(late)) == ("return 1", "")
    importlib.reload(module)
    assert quoted(early) == "return 22"


def test_a_script_that_is_run_again_in_one_process_is_not_quoted_from_its_first_run(tmp_path):
    (script := tmp_path / "again.py").write_text("remember()\nfirst = 1\n")
    runpy.run_path(str(script), {"remember": remember_sources}, "__main__")
    script.write_text("remember()\nsecond = 2\n")
    runpy.run_path(str(script), {"remember": remember_sources}, "__main__")
    assert quoted(script) == "second = 2"
