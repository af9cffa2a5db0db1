"""The `frame` start, for each kind of frame."""

import textwrap

import pytest
from support.programs import marked, place

pytestmark = pytest.mark.cuda

SETUP = "table = torch.ones(4, 2).cuda()\nids = torch.tensor([1, 9]).cuda()\n"
PROGRAMS = {
    "method with super and a private name": """
        class Base:
            def shift(self, ids):
                return ids + 1
        class Child(Base):
            __table = table
            def look(self, ids):
                moved = super().shift(ids)
                return self.__table[moved]  # CULPRIT
        Child().look(ids).tolist()
    """,
    "closure": """
        def outer(rows):
            offset = 2
            def inner(ids):
                moved = ids + offset
                return rows[moved]  # CULPRIT
            return inner
        outer(table)(ids).tolist()
    """,
    "lambda": """
        look = lambda ids: table[ids * 2]  # CULPRIT
        look(ids).tolist()
    """,
    "generator": """
        def rows(ids):
            for n in range(3):
                yield n
                picked = ids * n
                yield table[picked]  # CULPRIT
        [str(row) for row in rows(ids)]
        torch.cuda.synchronize()
    """,
    "comprehension": """
        def gather(batches):
            return [table[batch] for batch in batches]  # CULPRIT
        gather([ids * 0, ids])[0].tolist()
    """,
    "loop body in with blocks": """
        def train():
            for step in range(9):
                batch = torch.tensor([step]).cuda()
                with torch.no_grad(), torch.autocast("cuda", dtype=torch.bfloat16):
                    hidden = table @ table.T
                    assert hidden.dtype == torch.bfloat16 and not torch.is_grad_enabled()
                    hidden[batch]  # CULPRIT
        train()
    """,
    "a rebound input": """
        def loss(labels):
            labels = labels - 2
            return F.nll_loss(table[:2], labels).item()  # CULPRIT
        loss(ids.clamp(max=2))
    """,
    "an input changed in place": """
        def look(ids):
            ids += 1
            return table[ids].tolist()  # CULPRIT
        look(ids)
    """,
    "an input changed by a callee": """
        def bump(x):
            x.add_(1)
        def look(ids):
            bump(ids)
            return table[ids].tolist()  # CULPRIT
        look(ids)
    """,
    "cuda in every spelling": """
        def look(ids):
            a = torch.zeros(2, device="cuda:0").long() + torch.zeros(2).cuda().long()
            b = torch.zeros(2).to(torch.device("cuda", 0)).long() + ids.new_zeros(2).to(0)
            c = nn.Linear(2, 2).to("cuda")(a.float()).long() * 0
            with torch.cuda.device(0), torch.cuda.stream(torch.cuda.current_stream()):
                torch.cuda.synchronize()
            with torch.autocast("cuda"):
                assert (table @ table.T).dtype == torch.float16
            return table[ids + a + b + c].tolist()  # CULPRIT
        look(ids)
    """,
    "tensors in a dataclass and a UserDict": """
        import collections, dataclasses
        @dataclasses.dataclass
        class Batch:
            parts: collections.UserDict
        def look(batch):
            return table[batch.parts["ids"]].tolist()  # CULPRIT
        look(Batch(collections.UserDict(ids=ids)))
    """,
    "tied weights and eval mode": """
        def look(net, ids):
            assert net[0].weight is net[2].weight and not net.training
            return net(ids).tolist()  # CULPRIT
        net = nn.Sequential(nn.Embedding(4, 2), nn.Dropout(), nn.Linear(2, 4)).cuda().eval()
        net[2].weight = net[0].weight
        look(net, ids)
    """,
    "a batch of which only a part is kept": """
        def train():
            for step in range(9):
                batch = {"ids": torch.tensor([step]).cuda(), "sizes": torch.ones(1), "x": set()}
                table[batch["ids"]]  # CULPRIT
        train()
    """,
    "compiled": """
        class Net(nn.Module):
            def forward(self, ids):
                return table[ids]  # CULPRIT
        def step(net, ids):
            return net(ids).tolist()
        step(torch.compile(Net(), backend="eager"), ids)
    """,
}


@pytest.mark.parametrize("kind", PROGRAMS)
def test_the_frame_reproduces_the_fault(programs, kind):
    script = programs.write(SETUP + textwrap.dedent(PROGRAMS[kind]))
    assert programs.diagnose(script)["kind"] == "bad-operand"
    replay = programs.replay()
    assert (replay["outcome"], replay["start"]) == ("reproduced", "frame"), replay["notes"]
    assert place(replay["error"]["stack"][-1]) == marked(script)


def test_a_project_of_several_files_that_parses_its_arguments_at_import(programs):
    programs.write(
        """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--shift", type=int, required=True)
        args = parser.parse_args()
        SCALE, DEVICE = 1, torch.device("cuda:0")
        ZERO = torch.zeros(1, dtype=torch.long, device=DEVICE)
        """,
        "project/options.py",
    )
    model = programs.write(
        """
        from project import options
        class Net(nn.Module):
            def forward(self, ids):
                ids = ids * options.SCALE + options.args.shift + options.ZERO
                return torch.ones(4).to(options.DEVICE)[ids]  # CULPRIT
        """,
        "project/model.py",
    )
    script = programs.write("""
        from project import model, options
        options.SCALE = 10
        print(model.Net()(torch.tensor([2]).cuda()).item())
    """)
    assert "index 23 is out of range" in programs.run(script, "--shift", 3).err
    replay = programs.replay()
    assert (replay["outcome"], replay["start"]) == ("reproduced", "frame"), replay["notes"]
    assert place(replay["error"]["stack"][-1]) == marked(model)


def test_a_training_loop_is_never_run_again_from_its_caller(programs):
    script = programs.write("""
        def train(weights, ids):
            print("training")
            for epoch in range(5):
                weights[ids + epoch].sum().backward()
        train(torch.ones(4).cuda().requires_grad_(), torch.tensor([0]).cuda())
        torch.cuda.synchronize()
    """)
    programs.run(script)
    done = programs.saferepr("replay", programs.fault_file)
    assert "reproduced, from the frame at train.py:8" in done.out and "training" not in done.err


def test_with_no_source_the_module_call_is_the_start(programs):
    script = programs.write("""
        import threading
        names = {"ids": torch.tensor([9]).cuda(), "net": nn.Sequential(nn.Embedding(4, 2)).cuda()}
        (thread := threading.Thread(target=exec, args=("net(ids).tolist()", names))).start()
        thread.join()
    """)
    programs.run(script)
    replay = programs.replay()
    assert (replay["outcome"], replay["start"]) == ("reproduced", "call"), replay["notes"]
    assert replay["inputs"] == {"input": "rescued", "self[0].weight": "rescued"}


def test_random_numbers_leave_the_operator_as_the_start(programs):
    script = programs.write("""
        torch.ones(4).cuda()[torch.randint(10, 10**9, (1,), device="cuda")].item()  # CULPRIT
    """)
    value = programs.diagnose(script)["value"]
    replay = programs.replay()
    assert (replay["outcome"], replay["start"]) == ("reproduced", "operator")
    assert str(value) in replay["error"]["message"]
    assert place(replay["error"]["stack"][-1]) == marked(script)


def test_a_frame_on_a_healthy_device_passes(programs):
    script = programs.write("""
        def step(x):
            doubled = x * 2
            print(saferepr.replay().to_dict()["outcome"], doubled.tolist())
        step(torch.ones(1).cuda())
    """)
    assert programs.run(script).out == "passed [2.0]\n"
