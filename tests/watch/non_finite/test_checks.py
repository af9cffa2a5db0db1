"""What stops training, and what must not. With a budget of 0 no replay runs, so these are quick."""

import copy
import gc
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import saferepr

NAN = float("nan")


@pytest.fixture(autouse=True)
def stopping():
    torch.manual_seed(0)
    saferepr.install(nan=True, budget=0, save=False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def linear(device="cpu", **options):
    model = nn.Linear(2, 1).to(device)
    return model, torch.optim.Adam(model.parameters(), **options), torch.ones(3, 2, device=device)


def stopped_by(action, *arguments):
    with pytest.raises(saferepr.NonFiniteError) as caught:
        action(*arguments)
    assert isinstance(caught.value, FloatingPointError)
    assert saferepr.diagnose(caught.value) is caught.value.diagnosis
    return caught.value


def said(subject):
    """The text of an error or a diagnosis, without the frame in which a name is valid."""
    return re.sub(r" \(in test_\w+\)", "", str(subject))


def state_of(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def at_zero(values):
    """A finite loss with a gradient that is NaN."""
    return (values * 0).sqrt().sum()


def test_a_bad_loss_or_gradient_stops_the_step_and_leaves_the_weights_clean(device):
    model, optimizer, x = linear(device)
    before = state_of(model)
    for loss_of, headline in [
        (lambda y: (y * NAN).sum(), "the loss became NaN"),
        (lambda y: y.sum() + torch.inf, "the loss became infinite"),
        (at_zero, "the gradient of model.weight became NaN"),
        (lambda y: (y - y.detach()).sqrt().sum(), "the gradient of model.weight became infinite"),
    ]:
        optimizer.zero_grad()
        loss_of(model(x)).backward()
        error = stopped_by(optimizer.step)
        assert said(error) == f"{headline}; this step was not applied"
        assert state_of(model) == before and not optimizer.state


def test_without_a_replay_the_report_gives_the_loss_and_the_modules():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer, hidden = torch.optim.SGD(model.parameters()), model[0](torch.ones(2))
    (at_zero(hidden) + model[1](hidden.detach())).backward()
    diagnosis = stopped_by(optimizer.step).diagnosis
    assert str(diagnosis).splitlines()[-3:] == [
        "  origin    unknown: the weights take 36 bytes, and a replay's budget is 0 bytes; "
        "saferepr.install(budget=...) raises it",
        "  loss      finite",
        "  gradients not finite in model[0]",
    ]
    facts = diagnosis.to_dict()
    assert (facts["kind"], facts["operand"], facts["value"]) == ("non-finite", "gradient", "nan")
    assert eval(facts["variable"]["name"])[tuple(facts["variable"]["position"])].isnan()


def test_under_accumulation_the_guilty_pass_is_named_and_not_the_last():
    model, optimizer, x = linear()

    def train():
        for step in range(4):
            (at_zero if step == 1 else torch.sum)(model(x)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    assert stopped_by(train).diagnosis.to_dict()["counters"] == {"step": 1}


def test_a_closure_is_checked_before_the_weights_change():
    model, _, x = linear()
    before = state_of(model)

    def closure():
        (loss := at_zero(model(x))).backward()
        return loss

    for cls in (torch.optim.Adam, torch.optim.LBFGS):
        model.zero_grad()
        assert said(stopped_by(cls(model.parameters()).step, closure)).endswith("not applied")
        assert state_of(model) == before


def test_a_gradient_that_the_program_spoils_after_backward_is_not_blamed_on_backward():
    model, optimizer, x = linear()
    model(x).sum().backward()
    model.bias.grad /= 0
    report = said(stopped_by(optimizer.step).diagnosis)
    assert "the gradient of model.bias became infinite" in report
    assert "no call of backward left it so" in report


def test_adams_epsilon_in_float16_is_caught_after_the_step(device):
    model = nn.Linear(2, 1).to(device, torch.float16)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.tensor([1.0, 0.0]).to(model.weight)).backward()
    report = said(stopped_by(optimizer.step).diagnosis)
    assert "model.weight became NaN in the optimizer's step" in report
    assert "Adam.step left model.weight[0, 1] = nan" in report
    assert "gradient = 0.0, exp_avg = 0.0, exp_avg_sq = 0.0, lr = 0.001, eps = 1e-08" in report
    assert "eps is 0 in float16" in report and "not applied" not in report


def test_nan_that_a_weight_came_with_is_no_alarm_until_there_is_more():
    table = nn.Embedding(3, 2, sparse=True)
    table.weight.data[2] = NAN
    optimizer = torch.optim.SGD(table.parameters())
    table(torch.tensor([0])).sum().backward()
    optimizer.step()
    optimizer.param_groups[0]["lr"] = NAN
    assert "table.weight became NaN in the optimizer's step" in said(stopped_by(optimizer.step))


def test_statistics_from_a_batch_without_backward_are_not_blamed_on_the_next_ones_records():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer, points = torch.optim.SGD(model.parameters()), torch.randn(64, 2)
    points[3] = NAN
    for x in DataLoader(points, 32):
        if (loss := model(x).sum()).isfinite():
            loss.backward()
            diagnosis = stopped_by(optimizer.step).diagnosis
    assert diagnosis.to_dict()["records"] is None
    assert "may have been an earlier batch" in str(diagnosis)


def test_a_weight_is_named_by_its_layer_and_not_by_a_list_that_has_it_too():
    model = nn.Sequential(nn.Sequential(nn.Sequential(nn.Linear(2, 1))))
    model.all_weights = [*model.parameters()]
    optimizer = torch.optim.SGD(model.parameters())
    at_zero(model(torch.ones(2))).backward()
    assert "the gradient of model[0][0][0].weight" in said(stopped_by(optimizer.step))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_batch_that_is_skipped_is_still_an_alarm_if_it_has_ruined_statistics(compiled):
    model = copy.deepcopy(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False)))
    optimizer = torch.optim.SGD(model.parameters())
    run = torch.compile(model, backend="aot_eager") if compiled else model.forward

    def train():
        for step in range(4):
            optimizer.zero_grad()
            (loss := run(torch.randn(4, 2) * (NAN if step == 1 else 1)).sum()).backward()
            if loss.isfinite():
                optimizer.step()

    error = stopped_by(train)
    assert said(error).startswith("model[1].running_mean became NaN")
    assert error.diagnosis.to_dict()["counters"] == {"step": 1}
    healthy, optimizer, x = linear()  # The ruined model lives on, as it would in a notebook.
    healthy(x).sum().backward()
    optimizer.step()


def test_a_compiled_step_is_checked():
    model, optimizer, x = linear()

    @torch.compile(backend="eager")
    def step(scale):
        optimizer.zero_grad()
        (model(x) * scale).square().sqrt().sum().backward()
        optimizer.step()

    step(torch.tensor(1.0))
    before = state_of(model)
    stopped_by(step, torch.tensor(0.0))
    assert state_of(model) == before


def set_to_none(model, optimizer):
    for weight in model.parameters():
        weight.grad = None


def mend(model, optimizer):
    for weight in model.parameters():
        weight.grad.nan_to_num_()
    optimizer.step()


def test_a_program_may_skip_or_mend_a_bad_batch_itself():
    model, optimizer, x = linear()
    for skip in [
        lambda model, optimizer: optimizer.zero_grad(),
        lambda model, optimizer: model.zero_grad(set_to_none=False),
        lambda model, optimizer: (optimizer.zero_grad(), optimizer.step()),
        set_to_none,
        mend,
    ]:
        only_the_loss = [] if skip is mend else [lambda y: y.sum() + NAN]
        for loss_of in (at_zero, lambda y: (y * NAN).sum(), *only_the_loss):
            loss_of(model(x)).backward()
            skip(model, optimizer)
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert model.weight.isfinite().all()


def test_a_program_may_mend_its_gradients_in_a_hook():
    model, optimizer, x = linear()
    for weight in model.parameters():
        weight.register_hook(torch.nan_to_num)
    (model(x) * NAN).sum().backward()
    optimizer.step()
    assert model.weight.isfinite().all()


def test_a_loss_that_only_its_vast_scale_makes_infinite_is_no_alarm():
    model, optimizer, x = linear()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    scaler.scale(model(x).sum() + 100).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**126


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_a_scalers_overflows_are_no_alarm_until_its_scale_has_collapsed(device, fused):
    model, optimizer, x = linear(device, fused=fused)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**20)

    def train(loss_of):
        for _ in range(40):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = loss_of(model(x).float())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    train(torch.sum)
    assert 1 < scaler.get_scale() < 2**16
    assert "GradScaler has skipped steps" in said(stopped_by(train, at_zero).diagnosis)


def test_masks_of_minus_infinity_are_no_alarm():
    model = nn.Linear(3, 3)
    model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
    transitions = nn.Parameter(model.mask.clone())
    optimizer = torch.optim.Adam([*model.parameters(), transitions])
    for _ in range(3):
        scores = model(torch.randn(3, 3)) + model.mask + transitions
        scores.backward(torch.zeros(3, 3), retain_graph=True)
        F.cross_entropy(scores, torch.zeros(3, dtype=torch.long)).backward()
        optimizer.step()
        optimizer.zero_grad()
        transitions.data[2, 2] = -torch.inf  # A program may also mask more as it goes.
    assert transitions.isneginf().sum() == 4


def test_a_huge_but_finite_gradient_is_no_alarm(device):
    weight = nn.Parameter(torch.ones(100, device=device))
    optimizer = torch.optim.SGD([weight], lr=1e-30)
    (weight * 1e30).sum().backward()
    optimizer.step()
    assert weight.abs().max() < 1e-3


def test_a_skipped_batch_is_not_kept_past_the_next_backward_pass():
    model, optimizer, x = linear()
    marker = weakref.ref(held := nn.Identity())
    at_zero(model(x)).backward()
    del held
    optimizer.zero_grad()
    model(x).sum().backward()
    gc.collect()
    assert marker() is None


def test_a_last_batch_that_is_skipped_keeps_nothing_alive():
    def train():
        model, optimizer, _ = linear()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for x in DataLoader(torch.ones(3, 2)):
            at_zero(model(x)).backward()
        return [weakref.ref(each) for each in (model, optimizer, scheduler, x)]

    references = train()
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_switching_it_off_takes_the_hooks_away():
    model, optimizer, x = linear()
    patched = torch.autograd.backward
    saferepr.install(nan=False)
    assert torch.autograd.backward is patched.__wrapped__
    at_zero(model(x)).backward()
    optimizer.step()
    model, optimizer, x = linear()  # It finds what was made while it was off.
    with saferepr.install(nan=True):
        (model(x).sum() + NAN).backward()
        stopped_by(optimizer.step)
    assert torch.autograd.backward is patched.__wrapped__


def test_bad_settings_are_refused():
    with pytest.raises(saferepr.SafereprError, match="nan must be True or False, not 'yes'"):
        saferepr.install(nan="yes")
    with pytest.raises(saferepr.SafereprError, match="needs mode 'watch' or 'guard'"):
        saferepr.install("render", nan=True)
