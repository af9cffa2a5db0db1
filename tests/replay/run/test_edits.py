"""Did my fix work?"""

import shutil

import pytest
from support.programs import marked, place

pytestmark = pytest.mark.cuda

LOSSES = """
SHIFT = 1

def loss_of(scores, labels):
    shifted = labels + SHIFT
    return F.cross_entropy(scores, shifted)  # CULPRIT
"""
TRAIN = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, x, labels):
        return loss_of(self.head(x), labels)

def train():
    net = Net().cuda()
    for step in range(3):
        x, labels = torch.randn(2, 4).cuda(), torch.tensor([0, step]).cuda()
        loss = net(x, labels)
        loss.backward()
        print(loss.item())

train()
"""
CALL = "    return F.cross_entropy(scores, shifted)"
FIXES = {
    "the culprit's line": ("scores, shifted)", "scores, shifted - 1)"),
    "an earlier line": ("labels + SHIFT", "labels + 0"),
    "a new line": (CALL, f"    shifted[shifted > 2] = -100\n{CALL}"),
    "a new condition": (CALL, f"    if shifted.max() < 3:\n    {CALL}\n    return scores.sum()"),
    "a constant": ("SHIFT = 1", "SHIFT = 0"),
    "a new helper": (
        "def loss_of(scores, labels):\n",
        "import math\n\ndef cut(x):\n    return x.clamp(max=math.floor(1.5))\n\n"
        "def loss_of(scores, labels):\n    labels = cut(labels)\n",
    ),
    "a caller": ("self.head(x), labels)", "self.head(x), labels - 1)"),
    "the loop": ("        loss = net(", "        labels = labels % 2\n        loss = net("),
}


@pytest.fixture(params=["in the script", "in a module"])
def project(request, programs):
    """Its files, after the fault."""
    if request.param == "in the script":
        files = [programs.write(LOSSES + TRAIN, "project/train.py")]
    else:
        script = programs.write("from losses import loss_of\n" + TRAIN, "project/train.py")
        files = [programs.write(LOSSES, "project/losses.py"), script]
    programs.run(files[-1])
    return files


def edit(files, old, new):
    [file] = [file for file in files if old in file.read_text()]
    file.write_text(file.read_text().replace(old, new))
    return str(file)


@pytest.mark.parametrize("fix", FIXES)
def test_a_fix_passes(programs, project, fix):
    edited = edit(project, *FIXES[fix])
    replay = programs.replay()
    assert (replay["outcome"], replay["edited"]) == ("passed", [edited]), replay
    assert "the edit fixes this input" in replay["notes"]


def test_an_edit_that_does_not_help_is_reproduced_at_its_new_line(programs, project):
    edit(
        project,
        "def loss_of(scores, labels):\n",
        "# A\n# B\ndef loss_of(scores, labels):\n    x = 1\n",
    )
    replay = programs.replay()
    assert replay["outcome"] == "reproduced" and "still has the fault" in replay["notes"][0]
    assert place(replay["error"]["stack"][-1]) == marked(project[0])
    arguments = "-m", "saferepr", "replay", "--pdb", programs.fault_file
    shown = programs.python(*arguments, stdin="p x\nq\n").out
    assert f"({marked(project[0])[1]})loss_of()\n-> return F.cross_entropy(" in shown
    assert "(Pdb) 1\n" in shown


def test_an_edit_before_the_saved_inputs_cannot_be_tested(programs, project):
    edit(project, "nn.Linear(4, 3)", "nn.Linear(4, 4)")
    replay = programs.replay()
    assert replay["outcome"] == "reproduced" and "a replay cannot test it" in replay["notes"][0]


def test_an_edit_with_a_syntax_error_says_so(programs, project):
    edit(project, "labels + SHIFT", "labels +")
    replay = programs.replay()
    assert replay["outcome"] == "unsupported" and "has a syntax error" in replay["notes"][0]


def test_a_project_at_another_path_is_found_from_the_working_folder(programs, project, monkeypatch):
    moved = shutil.move(project[0].parent, programs.folder / "elsewhere")
    monkeypatch.chdir(moved)
    replay = programs.replay()
    assert (replay["outcome"], replay["start"], replay["edited"]) == ("reproduced", "frame", [])
    assert replay["error"]["stack"][-1]["file"] == str(moved / project[0].name)
    edit([moved / project[0].name], *FIXES["an earlier line"])
    assert programs.replay()["outcome"] == "passed"
