"""Two ranks over gloo, of which the second faults. No program here mentions saferepr."""

import socket
from pathlib import Path

import pytest
import torch

WORK = """
import os, torch
import torch.distributed as dist

def work(rank=None):
    if rank is not None:
        os.environ["RANK"], os.environ["WORLD_SIZE"] = str(rank), "2"
    dist.init_process_group("gloo")
    model = torch.nn.Embedding(5, 2).cuda()
    model(torch.tensor([7 * dist.get_rank()]).cuda()).sum().item()
    dist.barrier()
"""
SPAWN = """
if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="METHOD")
"""
LIGHTNING = """
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        index = torch.tensor([7 * self.global_rank]).cuda()
        return self.scale(batch).sum() * torch.ones(5).cuda()[index].item()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

model = Model()
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", devices=2, max_epochs=1, barebones=True)
trainer.fit(model, torch.utils.data.DataLoader(torch.ones(4, 1)))
"""
ACCELERATE = "accelerate launch --multi_gpu --num_processes=2 --main_process_port=PORT train.py"
LAUNCHES = [
    pytest.param(
        f"{WORK}work()", "torchrun --nproc-per-node=2 --master-port=PORT train.py", id="torchrun"
    ),
    pytest.param(WORK + SPAWN.replace("METHOD", "spawn"), "train.py", id="spawn"),
    pytest.param(WORK + SPAWN.replace("METHOD", "fork"), "train.py", id="fork"),
    pytest.param(
        f"{WORK}work()", ACCELERATE, id="accelerate", marks=pytest.mark.needs("accelerate")
    ),
    pytest.param(LIGHTNING, "train.py", id="lightning", marks=pytest.mark.needs("lightning")),
]


@pytest.fixture
def port(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", port)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return port


def assert_only_the_second_rank_reports(done):
    assert done.status and done.err.count("saferepr:") == 1, done.err
    assert "saferepr: [rank 1] index 7 is out of range" in done.err
    [file] = Path("state").glob("*.fault")
    assert "-rank1-" in file.name


@pytest.mark.cuda
@pytest.mark.parametrize(("source", "command"), LAUNCHES)
def test_run_follows_a_launchers_processes_with_its_flags(programs, port, source, command):
    programs.write(source, header="")
    words = command.replace("PORT", port).split()
    done = programs.python("-m", "saferepr", "run", "--checkpoint", "crash.pt", *words)
    assert_only_the_second_rank_reports(done)
    assert [path.name for path in Path().glob("crash*")] == ["crash-rank1.pt"]
    assert list(torch.load("crash-rank1.pt", weights_only=True)["modules"]) == ["model"]


@pytest.mark.cuda
def test_the_variable_turns_it_on_with_no_change_to_the_command(programs, port):
    script = programs.write(WORK + SPAWN.replace("METHOD", "spawn"), header="")
    assert_only_the_second_rank_reports(programs.python(script, SAFEREPR_AUTO="1"))
    [file] = Path("state").glob("*.fault")
    replay = programs.python("-m", "saferepr", "replay", file, SAFEREPR_AUTO="1")
    assert (replay.status, replay.err) == (0, "")


@pytest.mark.parametrize(
    ("env", "printed"),
    [
        ({}, "False False None"),
        ({"SAFEREPR_AUTO": "1"}, "True False watch"),
        ({"SAFEREPR_AUTO": "1", "SAFEREPR": "off"}, "True False None"),
    ],
)
def test_pythons_start_imports_saferepr_only_if_asked_and_never_torch(programs, env, printed):
    source = """if True:
        import sys
        loaded = [name in sys.modules for name in ("saferepr", "torch")]
        from saferepr._base.state import session
        print(*loaded, session.settings.mode)
    """
    assert programs.python("-c", source, **env).out.strip() == printed
