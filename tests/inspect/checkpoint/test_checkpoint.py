import resource
import textwrap
import zipfile
from pathlib import Path

import pytest
import torch

import saferepr

pytestmark = pytest.mark.cuda

TRAINING = """
import sys
from torch.optim import lr_scheduler as lrs
torch.manual_seed(0)
batches = [(torch.randint(9, (4,)).cuda(), torch.randint(3, (4,)).cuda()) for _ in range(20)]
batches[BAD][1][2] = 3

def main(how):
    model = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 3)).cuda()
    opt = OPTIMIZER
    sched = SCHEDULER
    first, skipped = 0, BAD if how == "clean" else None
    if how == "resume":
        saved = torch.load("crash.pt", weights_only=True)
        model.load_state_dict(saved["modules"]["model"])
        opt.load_state_dict(saved["optimizers"]["opt"])
        sched.load_state_dict(saved["schedulers"]["sched"])
        first = saved["counters"]["step"] + 1
    for step in range(first, 20):
        if step == skipped:
            continue
        if step == BAD:
            torch.cuda._sleep(10**9)
        opt.zero_grad()
        F.cross_entropy(model(batches[step][0]), batches[step][1]).backward()
        opt.step()
        sched.step()
    weights = [each.tolist() for each in model.parameters()]
    print(weights, float(opt.param_groups[0]["lr"]), opt.param_groups[0]["betas"], sched.last_epoch)

main(sys.argv[1])
"""
ADAMW = "torch.optim.AdamW(model.parameters(), 0.1)"
WARM_UP = "[lrs.LinearLR(opt, total_iters=9), lrs.CosineAnnealingLR(opt, 9)]"
RECIPES = {
    "one cycle": (ADAMW, "lrs.OneCycleLR(opt, 0.1, total_steps=30)", 6),
    "a warm-up that the host has left": (ADAMW, f"lrs.SequentialLR(opt, {WARM_UP}, [9])", 6),
    "the first batch": (ADAMW, "lrs.MultiStepLR(opt, [3, 5])", 0),
    "more numbers on the host": (
        "torch.optim.NAdam(model.parameters())",
        "lrs.LambdaLR(opt, lambda n: __import__('numpy').cos(n / 20))",
        6,
    ),
}
FAULT = "torch.ones(3).cuda()[torch.tensor([7]).cuda()].item()\n"
MODEL = "model = nn.Linear(2, 2).cuda()\n"


def run(programs, source, *arguments, mode="watch", **env):
    options = ["--mode", mode, "--checkpoint", "crash.pt", "--save", programs.fault_file]
    return programs.saferepr("run", *options, programs.write(source), *arguments, **env)


def checkpoint(programs, source, **options):
    done = run(programs, source, **options)
    assert Path("crash.pt").exists(), done.err
    saved = torch.load("crash.pt", weights_only=True)
    assert all(note in done.err for note in saved["notes"])
    return saved


@pytest.mark.parametrize(
    ("recipe", "mode"), [*((name, "watch") for name in RECIPES), ("one cycle", "guard")]
)
def test_a_resumed_run_ends_bit_for_bit_as_one_that_never_had_the_bad_batch(programs, recipe, mode):
    optimizer, scheduler, bad = RECIPES[recipe]
    source = TRAINING.replace("OPTIMIZER", optimizer).replace("SCHEDULER", scheduler)
    source = source.replace("BAD", str(bad))
    crashed = run(programs, source, "crash", mode=mode)
    saved = torch.load("crash.pt", weights_only=True)
    assert (crashed.status, saved["counters"], saved["notes"]) == (1, {"step": bad}, [])
    assert crashed.err.splitlines()[-1].split() == [
        "sched.load_state_dict(saved['schedulers']['sched'])"
    ]
    resumed, clean = (run(programs, source, how).out for how in ("resume", "clean"))
    assert resumed == clean != ""


def test_what_a_trainer_holds_is_found_once_and_under_its_shortest_name(programs):
    saved = checkpoint(
        programs,
        """
        class Trainer:
            def __init__(self, model):
                self.model, self.head, self.loss = model, model[1], nn.CrossEntropyLoss()
                self.average = nn.Linear(2, 2).cuda().half()
                self.optimizers = [torch.optim.SGD(model.parameters(), 0.1)]
                self.scaler = torch.amp.GradScaler(init_scale=8)

            def fit(self):
                self.scaler.scale(torch.ones(1).cuda())
                torch.ones(3).cuda()[torch.tensor([7]).cuda()].item()

        def main():
            net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).cuda()
            net[1].weight = net[0].weight
            trainer = Trainer(net)
            trainer.fit()

        main()
        """,
    )
    assert [*saved["modules"], *saved["optimizers"]] == [
        *("net", "trainer.average", "trainer.optimizers[0]")
    ]
    net = saved["modules"]["net"]
    assert net["0.weight"].data_ptr() == net["1.weight"].data_ptr() and net._metadata
    assert saved["modules"]["trainer.average"]["bias"].dtype == torch.float16
    assert saved["scalers"]["trainer.scaler"]["scale"] == 8


CAVEATS = {
    "during a step of opt, which may be torn": """
        class Clumsy(torch.optim.SGD):
            def step(self):
                model.bias.data.add_(1)
                torch.ones(3).cuda()[torch.tensor([7]).cuda()]
        opt = Clumsy(model.parameters())
        opt.step()
        model.bias.sum().item()
    """,
    "non-finite values (NaN or infinity): model.bias": f"model.bias.data[1] = torch.nan\n{FAULT}",
    "running statistics of norm may have seen": f"norm = nn.BatchNorm1d(2).cuda()\n{FAULT}",
    "opt made its last step with step = 3; gradients accumulated": """
        opt = torch.optim.SGD(model.parameters())
        for step in range(8):
            model(torch.ones(2).cuda())[torch.tensor([7 * (step == 6)]).cuda()].sum().backward()
            if step % 4 == 3:
                opt.step()
        model.bias.sum().item()
    """,
    "left out, since it is not plain data: odd._extra_state": f"""
        class Odd(nn.Linear):
            def get_extra_state(self):
                return print
        odd = Odd(1, 1)
        {FAULT}
    """,
}


@pytest.mark.parametrize("caveat", CAVEATS)
def test_what_cannot_be_made_right_is_said(programs, caveat):
    [note] = checkpoint(programs, MODEL + textwrap.dedent(CAVEATS[caveat]))["notes"]
    assert caveat in note


def test_a_fault_in_the_closure_of_a_step_tears_nothing(programs):
    saved = checkpoint(
        programs,
        """
        model = nn.Linear(2, 2).cuda()
        opt = torch.optim.Adam(model.parameters())
        x, indices = torch.ones(2).cuda(), torch.tensor([[0], [1], [7], [0]]).cuda()
        for step in range(4):
            opt.step(lambda: model(x)[indices[step]].sum().backward())
        model.bias.sum().item()
        """,
    )
    assert saved["notes"] == [] and saved["optimizers"]["opt"]["state"][0]["step"] == 2


def test_it_comes_through_an_abort_and_a_second_fault_gets_a_new_name(programs):
    Path("crash.pt").write_text("mine")
    script = programs.write("""
        saferepr.install(checkpoint="crash.pt")
        def main():
            model = nn.Linear(2, 2).cuda()
            pinned = torch.tensor([7]).pin_memory()
            picked = model.bias[pinned.cuda(non_blocking=True)]
            try:
                picked.item()
            finally:
                del pinned
        main()
    """)
    done = programs.python(script)
    assert done.status == -6 and "crash-2.pt" in done.err and Path("crash.pt").read_text() == "mine"
    assert list(torch.load("crash-2.pt", weights_only=True, mmap=True)["modules"]) == ["model"]


def test_a_full_disk_costs_only_the_checkpoint(programs):
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (5 << 20, -1))\n"
    large = "saferepr.install(budget=0)\nmodel = nn.Linear(2000, 2000).cuda()\n"
    done = run(programs, f"{large}try:\n    {FAULT}finally:\n    {limit}")
    assert done.status == 1 and "no checkpoint was saved" in done.err and "too large" in done.err
    assert programs.diagnosis()["value"] == 7 and not [*programs.folder.glob("*crash*")]


def test_a_tensor_of_many_pieces_is_whole_aligned_and_never_held_in_memory(programs):
    source = f"""
        import resource, sys
        saferepr.install(budget=0)
        model = nn.Embedding(1 << 16, 1 << 11, _weight=torch.empty(1 << 16, 1 << 11, device="cuda"))
        model.weight.data[:] = torch.arange(1 << 16).cuda()[:, None]
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        try:
            {FAULT}
        except RuntimeError:
            before = peak()
            sys.excepthook(*sys.exc_info())
            print(peak() - before)
    """
    assert int(run(programs, source).out) < 200
    weight = torch.load("crash.pt", weights_only=True, mmap=True)["modules"]["model"]["weight"]
    assert weight.data_ptr() % 64 == 0 and torch.equal(weight[:, -1], torch.arange(2.0**16))
    assert zipfile.ZipFile("crash.pt").testzip() is None


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing/crash.pt", "its folder does not exist"),
        (".", "it is a folder"),
        ("/proc/crash.pt", "cannot be written"),
        ("", "must be the path of a file"),
        (True, "must be the path of a file"),
    ],
)
def test_a_bad_path_is_refused_at_once(path, cause):
    with pytest.raises(saferepr.SafereprError, match=cause):
        saferepr.install(checkpoint=path)
