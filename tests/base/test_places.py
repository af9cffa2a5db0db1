"""A file is the user's whatever it is called."""

import pytest
from support.programs import marked, place

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    "name",
    [
        "data/pdb.py",
        "data/bdb.py",
        "tools/runpy.py",
        "tools/pydevd.py",
        "debugpy/notes.py",
        "graphs/label_propagate.py",
        "graphs/label_propagate_features.py",
        "torchinductor_study/model.py",
    ],
)
def test_a_file_that_is_named_like_a_tools_is_blamed_and_replayed(programs, name):
    module = programs.write(
        "def look(x, first):\n    for step in [first]:\n        return x[x]  # CULPRIT\n", name
    )
    script = programs.write(f"""
        import runpy
        runpy.run_path("{name}")["look"](torch.tensor([5]).cuda(), 3).item()
    """)
    assert "in look, with step = 3" in programs.run(script).err
    diagnosis = programs.diagnosis()
    assert place(diagnosis["user"]) == marked(module) and len(diagnosis["stack"]) == 2
    assert programs.replay()["outcome"] == "reproduced"
