"""What a watched call notes is what was true then, however far the program has moved on."""

import re
import textwrap

import pytest

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("either_recorder", "either_pace")]

SETUP = "table, ids = torch.ones(4).cuda(), torch.arange(9).cuda()\n"
LOOPS = {
    "in the caller": """
        def look(n):
            return table[ids[n : n + 1]]
        for step in range(9):
            look(step)
    """,
    "as a global that the callee sets": """
        def train():
            global step
            for step in range(9):
                table[ids[step : step + 1]]
        step = 0
        train()
    """,
    "as a global that a helper sets": """
        def advance():
            global step
            step += 1
        def train():
            for n in range(9):
                advance()
                table[ids[n : n + 1]]
        step = -1
        train()
    """,
    "in the caller of a generator": """
        def rows():
            for n in range(9):
                yield table[ids[n : n + 1]]
        source = rows()
        for step in range(9):
            next(source)
    """,
    "inside a module": """
        class Net(nn.Module):
            def forward(self):
                for step in range(9):
                    table[ids[step : step + 1]]
        Net()()
    """,
}


@pytest.mark.parametrize("where", LOOPS)
def test_the_step_is_that_of_the_culprit(programs, where):
    report = programs.run(programs.write(SETUP + textwrap.dedent(LOOPS[where]))).err
    # Only a loop's own variable is a counter, but any other is noted as it was.
    counter = "n" if "helper" in where else "step"
    assert "index 4 is out of range" in report and f"{counter} = 4" in report, report
    assert re.search(
        r"^ +step +4$", programs.saferepr("show", programs.fault_file).out, re.MULTILINE
    )


def test_the_module_is_the_innermost_whatever_ran_before_it(programs):
    script = programs.write("""
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed = nn.Embedding(9, 2)
            def forward(self, ids):
                return self.embed(ids).sum(1).long()[ids * 0] + ids[ids]
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = nn.ModuleList([Block(), Block()])
            def forward(self, ids):
                return self.blocks[0](ids * 0), self.blocks[1](ids)
        (net := Net().cuda())(torch.tensor([5]).cuda())
    """)
    found = programs.diagnose(script)
    assert (found["operator"], found["module"]) == ("index", "blocks.1")
    assert [at["line"] for at in found["stack"]] == [17, 16, 10]


def test_a_tracer_that_starts_after_a_watched_call_sees_every_line(programs):
    script = programs.write("""
        import bdb
        class Lines(bdb.Bdb):
            def user_line(self, frame):
                if frame.f_code.co_name == "step":
                    print(frame.f_lineno)
        def step(x):
            x[x]
            Lines().set_trace()
            x[x]
            return x
        step(torch.tensor([0]).cuda())
    """)
    assert programs.run(script).out.split()[-2:] == ["13", "14"]


def test_of_a_deep_recursion_only_the_inner_frames_are_noted(programs):
    script = programs.write("""
        def descend(depth):
            return descend(depth - 1) if depth else ids[ids]
        ids = torch.tensor([5]).cuda()
        descend(300).item()
    """)
    found = programs.diagnose(script)
    assert (found["value"], len(found["stack"])) == (5, 200)
