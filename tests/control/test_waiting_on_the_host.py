"""`%offload optimizer`, `%offload --idle` and `%recompute --layers`."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import gpumagic
from gpumagic.control.offload_recompute import class_swap, offloading
from tests.notebook import MiB, rise

OPTIMIZERS = {
    "AdamW": {},
    "Adam": {"fused": True},
    "SGD": {"momentum": 0.9},
    "RMSprop": {"foreach": True},
    "Adafactor": {},
    "NAdam": {},
}


def flat():
    torch.manual_seed(0)
    stages = ((nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout()) for _ in range(3))
    return nn.Sequential(*(layer for stage in stages for layer in stage))


def train(model, optimizer, scheduler=None):
    def closure():
        optimizer.zero_grad()
        (loss := model(torch.randn(16, 8)).square().mean()).backward()
        return loss

    losses = []
    for _ in range(3):
        losses.append(optimizer.step(closure))
        if scheduler:
            scheduler.step()
    return losses, model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_in_parts_is_one_step_with_the_same_values(name):
    warnings.simplefilter("error")
    results = []
    for is_offloaded in (False, True):
        model, steps = flat(), []
        groups = [{"params": model[:4].parameters(), "lr": 0.1}, {"params": model[4:].parameters()}]
        optimizer = getattr(torch.optim, name)(groups, lr=0.01, **OPTIMIZERS[name])
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        optimizer.register_step_post_hook(lambda each, *_, steps=steps: steps.append(len(each.param_groups)))
        if is_offloaded:
            gpumagic.offload(optimizer)
        results.append((train(model, optimizer, scheduler), steps))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert type(pickle.loads(pickle.dumps(optimizer))) is type(copy.deepcopy(optimizer)) is type(optimizer)
    gpumagic.offload(optimizer, undo=True)
    assert type(optimizer) is getattr(torch.optim, name)


def test_an_optimizer_whose_step_is_unknown_is_refused():
    class Own(torch.optim.SGD):
        def step(self):
            super().step()

    for kind in (Own, torch.optim.LBFGS):
        with pytest.raises(ValueError, match="may need all weights at once"):
            gpumagic.offload(optimizer := kind(flat().parameters()))
        assert type(optimizer) is kind


@pytest.mark.parametrize("layers", [1, 2, 5])
def test_runs_of_layers_train_as_the_whole_does(layers):
    results = []
    for is_recomputed in (False, True):
        model = flat()
        if is_recomputed:
            gpumagic.recompute(model, layers=layers)
        results.append(train(model, torch.optim.SGD(model.parameters(), 0.1)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    with pytest.raises(ValueError, match="no plain"):
        gpumagic.recompute(model[0], layers=2)


def test_idle_weights_train_and_keep_their_statistics():
    """Without a GPU, `cpu:0` is another device, to which a tensor is really copied."""

    results = []
    for is_idle in (False, True):
        model = flat()
        if is_idle:
            class_swap.change(
                model, offload=offloading.Offload(torch.device("cpu"), torch.device("cpu:0"), is_idle=True)
            )
        results.append(train(model, torch.optim.SGD(model.parameters(), 0.1)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert model[0].weight.to("cpu:0") is not model[0].weight


@pytest.mark.gpus("1GiB")
def test_state_and_idle_weights_leave_the_gpu_and_come_back(nb):
    nb.run("""
    def make():
        return nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(16)]).cuda()
    model, teacher, x = make(), make().requires_grad_(False), torch.ones(8, 1024).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    def step():
        with torch.autocast("cuda"):
            loss = teacher(model(x)).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    step()
    """)
    before = nb.value("torch.cuda.memory_allocated()")
    nb.run("%offload -q optimizer\n%offload -q teacher.* --idle")
    assert before - nb.value("torch.cuda.memory_allocated()") == pytest.approx(192 * MiB, rel=0.01)
    assert "`optimizer`: state on cpu" in nb.text("%offload") and "weights wait on cpu" in nb.text()
    assert 64 * MiB < rise(nb.measure("step()\nstep()"), "cuda:0") < 110 * MiB
    nb.run("optimizer.load_state_dict(optimizer.state_dict())")
    assert not nb.value("optimizer.state[model[0].weight]['exp_avg'].is_cuda")
    nb.run("%offload -q --undo\nstep()")
    assert nb.value("torch.cuda.memory_allocated()") == before


@pytest.mark.gpus("1GiB")
def test_a_host_without_room_gives_an_error_and_is_no_plan(nb, monkeypatch):
    for module in ("control.offload_recompute.offloading", "planner.costs"):
        monkeypatch.setattr(f"gpumagic.{module}.host_room", lambda: (8192 * MiB, 50 * MiB))
    nb.run("model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Tanh()).cuda(), torch.ones(2**22, 8).cuda()")
    error = nb.attempt("%offload -q model --saved\nmodel(x)").error_in_exec
    assert "The host has 50.0 MiB free" in str(error)
    del error
    nb.run("%offload -q --undo\ndel model, x\n%gpufree -q")
    nb.run("model = nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(16)]).cuda()")
    nb.measure(
        "adam = torch.optim.Adam(model.parameters())\nmodel(torch.ones(1024).cuda()).sum().backward()\nadam.step()"
    )
    nb.run("del adam\n%gpufree -q")
    assert "more of the host's memory, and only 50.0 MiB is free" in nb.text("%gpufix --within 200MiB")


def test_an_optimizer_that_is_made_later_is_offloaded_at_its_first_step():
    results = []
    for is_offloaded in (False, True):
        model = flat()
        if is_offloaded:
            gpumagic.offload(model, state=True)
        optimizer, other = torch.optim.AdamW(model.parameters()), torch.optim.Adam(nn.Linear(2, 2).parameters())
        other.step()
        results.append(train(model, optimizer))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert type(optimizer) is not torch.optim.AdamW and type(other) is torch.optim.Adam
    gpumagic.offload(model, undo=True)
    optimizer.step()
    assert type(optimizer) is torch.optim.AdamW


@pytest.mark.gpus("1GiB")
def test_the_state_never_is_whole_on_the_gpu_under_a_scaler_and_a_scheduler(nb):
    nb.run("""
    model = nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(16)]).cuda()
    def fit():
        optimizer, scaler = torch.optim.Adam(model.parameters(), fused=True), torch.amp.GradScaler()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for _ in range(2):
            scaler.scale(model(torch.ones(1024).cuda()).sum()).backward()
            scaler.step(optimizer), scaler.update(), scheduler.step()
        return optimizer
    %offload -q model --state
    """)
    assert rise(nb.measure("made = fit()"), "cuda:0") < 110 * MiB
    assert nb.value("made.state[model[0].weight]['exp_avg'].is_cpu")
