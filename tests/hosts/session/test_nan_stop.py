"""Whole runs with `--nan`, in which the report runs its own replay."""

import socket

import pytest
import torch
from support.programs import marked, place

from saferepr._hosts.session import nan_stop

LOOP = """
from torch.utils.data import DataLoader

def length_of(points):
    return points.square().sum(1).sqrt()  # CULPRIT

torch.manual_seed(0)
points = torch.randn(128, 2)
points[77] = VALUE
model = nn.Linear(2, 2, bias=False).to(DEVICE)
optimizer, total, losses = torch.optim.Adam(model.parameters()), 0, []
for step, batch in enumerate(DataLoader(points, 32)):
    loss = length_of(model(batch.to(DEVICE))).mean()
    total += loss.detach()
    losses.append(loss.item())
    assert loss.dim() == 0
    if len(batch) == 1:
        continue
    loss.backward()
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
"""


def run(programs, source, *options, **env):
    script = programs.write(source)
    done = programs.saferepr("run", "--nan", "--save", programs.fault_file, *options, script, **env)
    assert done.status == 1 and "saferepr.NonFiniteError: " in done.err, done.err
    return script, done.err


def loop(value="0", device="cpu"):
    return LOOP.replace("VALUE", value).replace("DEVICE", repr(device))


@pytest.mark.cuda
def test_the_report_names_the_line_of_an_accumulated_batch_and_saves_clean_weights(programs):
    script, report = run(programs, loop(device="cuda"), "--checkpoint", "crash.pt")
    assert "saferepr: the gradient of model.weight became NaN; this step was not applied" in report
    assert "the gradient of sqrt is infinite at element [13], where its input is 0.0" in report
    assert "this batch has the records 64 to 95 of points" in report
    assert "the loss is finite, so it began in the backward pass" in report
    diagnosis = programs.diagnosis()
    assert place(diagnosis["user"]) == marked(script)
    assert (diagnosis["operator"], diagnosis["counters"]) == ("sqrt", {"step": 2})
    saved = torch.load("crash.pt", weights_only=True)
    assert saved["modules"]["model"]["weight"].isfinite().all() and "torn" not in report
    assert saved["optimizers"]["optimizer"]["state"][0]["step"] == 1
    assert programs.replay()["outcome"] == "reproduced"


def test_the_variable_alone_finds_a_nan_in_the_data_with_no_gpu(programs):
    source = loop("torch.tensor([1, torch.nan])")
    source = source.replace("    loss = ", "    batch = batch - batch.mean()\n    loss = ")
    script = programs.write(source, header="import torch, torch.nn as nn")
    report = programs.python(script, SAFEREPR_NAN="1", CUDA_VISIBLE_DEVICES="").err
    assert "origin    it came in the data: batch[13, 1] = nan" in report, report
    assert "record    points[77]" in report


def test_minus_infinity_in_the_data_is_no_mask_if_it_does_harm(programs):
    _, report = run(programs, loop("-torch.inf"))
    assert "it came in the data: batch[13, 0] = -inf" in report and "points[77]" in report, report


def test_a_replay_goes_back_past_a_rebound_batch_and_drops_out_the_same_elements(programs):
    script, report = run(
        programs,
        """
        from torch.utils.data import DataLoader

        torch.manual_seed(1)
        model = nn.Linear(12, 1)
        optimizer = torch.optim.SGD(model.parameters())
        loader = DataLoader([(row, 0) for row in torch.rand(32000, 12)], 32)
        for step, (x, y) in enumerate(loader):
            x = nn.functional.dropout(x)
            x = x / x.std(1, keepdim=True)  # CULPRIT
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
        """,
    )
    assert "origin    div gives NaN" in report and "this batch has the records" in report, report
    assert place(programs.diagnosis()["user"]) == marked(script)


def test_what_the_cpu_does_not_reproduce_is_said_with_what_is_certain(programs):
    source = loop("1").replace("return points.", "return (points * (step != 2 or REPLAY())).")
    _, report = run(
        programs, f"import os\nREPLAY = lambda pid=os.getpid(): os.getpid() != pid{source}"
    )
    assert "origin    unknown: a replay on the CPU did not reproduce it" in report, report
    assert "loss      finite\n  gradients not finite in model\n" in report


def test_a_replay_that_takes_too_long_is_ended(programs, monkeypatch):
    monkeypatch.setattr(nan_stop, "SECONDS_FOR_REPLAY", 0)
    assert "unknown: the replay was ended after a minute" in run(programs, loop())[1]


@pytest.mark.cuda
def test_an_overflow_that_ruins_running_statistics_is_caught_in_its_step(programs):
    script, report = run(
        programs,
        """
        from torch.utils.data import DataLoader

        clips = torch.randn(32, 1, 8)
        clips[13] *= 1e6
        model = nn.Sequential(nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2)).cuda()
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler()
        for step, x in enumerate(DataLoader(clips, 4)):
            with torch.autocast("cuda", torch.float16):
                loss = model(x.cuda()).float().square().mean()  # CULPRIT
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        """,
        "--checkpoint",
        "crash.pt",
    )
    saved = torch.load("crash.pt", weights_only=True)["modules"]["model"]
    assert (saved["1.running_mean"].tolist(), saved["1.running_var"].tolist()) == ([0, 0], [1, 1])
    assert "are saved as new, and recover in training: model.1" in report
    assert "a forward pass has ruined model[1].running_mean, model[1].running_var" in report
    assert "the cast gives" in report and "this overflows float16" in report
    diagnosis = programs.diagnosis()
    assert place(diagnosis["user"]) == marked(script)
    assert (diagnosis["counters"], diagnosis["records"]) == ({"step": 3}, [12, 13, 14, 15])


def test_a_statistic_that_overflows_alone_is_traced_in_a_compiled_model(programs):
    script, report = run(
        programs,
        """
        class Net(nn.Sequential):
            def forward(self, x):
                return self[1](self[0](x))  # CULPRIT

        model = torch.compile(Net(nn.BatchNorm1d(1), nn.Linear(1, 1)), backend="aot_eager")
        optimizer = torch.optim.SGD(model.parameters())
        for scale in (1, 1e30):
            optimizer.zero_grad()
            model(torch.tensor([[1.0], [2.0]]) * scale).sum().backward()
            optimizer.step()
        """,
    )
    assert "running_var became infinite" in report and "batch_norm gives inf" in report, report
    assert place(programs.diagnosis()["user"]) == marked(script)


MODEL = """
class Model(BASE):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(2, 2, bias=False)

    def forward(self, x):
        return {"loss": self.project(x).square().sum(1).sqrt().mean()}  # CULPRIT

    def training_step(self, batch, batch_idx):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

data = [{"x": torch.randn(2) * (n != 9)} for n in range(16)]
"""
TRAINER = f"""
import transformers
{MODEL.replace("BASE", "nn.Module")}
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, report_to=[],
    train_sampling_strategy="sequential", disable_tqdm=True, dataloader_pin_memory=False)
transformers.Trainer(Model(), arguments, train_dataset=data).train()
"""
LIGHTNING = f"""
import lightning
{MODEL.replace("BASE", "lightning.LightningModule")}
trainer = lightning.Trainer(max_epochs=1, logger=False, enable_progress_bar=False)
trainer.fit(Model(), torch.utils.data.DataLoader(data, 2))
"""


@pytest.mark.cuda
@pytest.mark.parametrize(
    "source",
    [
        pytest.param(TRAINER, id="Trainer", marks=pytest.mark.needs("transformers", "accelerate")),
        pytest.param(LIGHTNING, id="Lightning", marks=pytest.mark.needs("lightning")),
    ],
)
def test_under_a_framework_the_report_has_the_line_and_the_records(programs, source):
    script, report = run(programs, source, "--checkpoint", "crash.pt")
    assert "project.weight became NaN; this step was not applied" in report
    assert "a checkpoint of" in report and "torn" not in report
    diagnosis = programs.diagnosis()
    assert (place(diagnosis["user"]), diagnosis["records"]) == (marked(script), [8, 9]), report


def test_under_ddp_every_rank_stops_and_the_guilty_one_names_the_line(programs):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = programs.write("""
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2, bias=False))
        optimizer, rank = torch.optim.SGD(model.parameters()), torch.distributed.get_rank()
        for step in range(9):
            x = torch.ones(1, 2) * ((rank, step) != (1, 3))
            optimizer.zero_grad()
            model(x).square().sum().sqrt().backward()
            optimizer.step()
    """)
    launch = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = programs.python(
        "-m", "saferepr", "run", "--nan", *launch, script, GLOO_SOCKET_IFNAME="lo"
    )
    for rank in (0, 1):
        assert f"[rank {rank}] the gradient of model.module.weight became NaN" in done.err, done.err
    assert done.err.count("origin    the gradient of sqrt is infinite") == 1
    assert done.err.count("it may have come from another rank") == 1 and done.status == 1


def test_no_replay_is_offered_for_what_the_optimizers_step_did(programs):
    source = """
        optimizer = torch.optim.Adam([weight := nn.Parameter(torch.ones(1).half())])
        (weight * 0).backward()
        optimizer.step()
    """
    _, report = run(programs, source)
    shown = programs.saferepr("show", programs.fault_file).out
    assert "saferepr show" in report and "in the optimizer's step" in shown
    assert "saferepr replay" not in report + shown
