"""A frozen module's state is held by what it does, whatever its buffers are called."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.ao.quantization import FakeQuantize

import gpumagic
from tests.control.test_freeze import changed_by, frozen, needs_torchscript

WAYS = {
    "constant": lambda layer, name, x: None,
    "rebound": lambda layer, name, x: layer._buffers.update({name: getattr(layer, name) + x.detach().mean()}),
    "in place": lambda layer, name, x: getattr(layer, name).add_(x.detach().mean()),
    "data": lambda layer, name, x: getattr(layer, name).data.mul_(1.5),
}


class Layer(nn.Module):
    def __init__(self, name="scale", way="in place", size=1, always=False, drops=False):
        super().__init__()
        self.name, self.way, self.always, self.drops = name, way, always, drops
        self.register_buffer(name, torch.ones(size))

    def forward(self, x):
        if self.training or self.always:
            WAYS[self.way](self, self.name, x)
        x = x * getattr(self, self.name)[0].clone()
        return nn.functional.dropout(x, 0.5, self.training) if self.drops else x


def around(layer):
    return nn.Sequential(nn.Linear(8, 8), layer, nn.Linear(8, 8))


@given(
    st.sampled_from(["scale", "pixel_avg", "running_total"]),
    st.sampled_from(list(WAYS)),
    st.sampled_from([1, 2**19]),
    st.booleans(),
    st.booleans(),
)
def test_nothing_changes_and_dropout_goes_on(name, way, size, always, drops):
    model, x = around(Layer(name, way, size, always, drops)), torch.ones(64, 8)
    stored = copy.deepcopy(model[1]).eval()
    gpumagic.freeze(model[1])
    for each in (model, copy.deepcopy(model)):
        first = each[1](x)
        assert bool((first == 0).any()) == drops
        assert drops or always or torch.equal(first, stored(x))
        assert not changed_by(lambda each=each: [each.train(mode)(x).sum().backward() for mode in (False, True)], each)
    gpumagic.unfreeze(model)
    assert changed_by(lambda: model(x), model) == ({f"1.{name}"} if way != "constant" else set())
    assert not model[1]._forward_hooks and not model[1]._forward_pre_hooks


def test_state_in_a_parameter_is_held_and_a_cache_may_grow():
    class Codes(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes, self.length = nn.Parameter(torch.ones(8), requires_grad=False), 1
            self.register_buffer("table", torch.ones(1), persistent=False)

        def forward(self, x):
            self.codes.data.add_(1)
            if len(x) > self.length:
                self.length, self.table = len(x), torch.ones(len(x))
            return x * self.table[: len(x), None] + self.codes

    model = around(Codes())
    gpumagic.freeze(model[1])
    assert not changed_by(lambda: [model(torch.ones(n, 8)) for n in (4, 3, 6)], model)


def test_under_the_compiler_and_in_a_pickle():
    model = around(Layer())
    gpumagic.freeze(model[1])
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert not changed_by(lambda: [compiled(torch.ones(2, 8)).sum().backward() for _ in range(2)], model)
    assert b"gpumagic." not in (data := pickle.dumps(model))
    assert pickle.loads(data)(torch.ones(2, 8)).shape == (2, 8)


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("by", torch.ones(8))

    def forward(self, x):
        return x + self.by


@needs_torchscript
def test_a_frozen_model_can_still_be_scripted():
    gpumagic.freeze((model := around(Shift()))[1])
    with pytest.warns(UserWarning, match="ends the hold"):
        assert torch.equal(torch.jit.script(model)(torch.ones(8)), model(torch.ones(8)))


def test_an_observer_stays_still_through_checkpoints_and_stays_out_of_them():
    model = around(FakeQuantize())
    before = copy.deepcopy(model.state_dict())
    gpumagic.freeze(model[1])
    assert model.state_dict()["1.observer_enabled"] == 1
    model.load_state_dict(before)
    assert not changed_by(lambda: model(torch.randn(4, 8)), model)


def test_a_deep_copy_remembers_what_was_frozen_before():
    model = around(nn.Linear(8, 8))
    model[0].requires_grad_(False)
    gpumagic.freeze(model[1])
    gpumagic.unfreeze(twin := copy.deepcopy(copy.deepcopy(model)))
    assert frozen(twin) == ["0.weight", "0.bias"]


def test_update_bn_leaves_frozen_statistics_alone():
    model = around(nn.BatchNorm1d(8))
    model(torch.randn(4, 8))
    gpumagic.freeze(model[1])
    assert not changed_by(lambda: torch.optim.swa_utils.update_bn([torch.randn(4, 8)], model), model)
    gpumagic.unfreeze(model)
    assert changed_by(model[1].reset_running_stats, model)


@pytest.mark.slow
@pytest.mark.libraries
def test_unfreezing_a_peft_model_leaves_its_base_and_says_how_to_train(nb):
    peft = pytest.importorskip("peft")
    model = nb.ns["model"] = peft.get_peft_model(around(nn.ReLU()), peft.LoraConfig(target_modules=["0"]))
    before = frozen(model)
    assert "trainable already" in repr(gpumagic.unfreeze(model)) and frozen(model) == before
    model.requires_grad_(False)
    nb.run(nb.value("gpumagic.unfreeze(model)").details[0].split("`")[1] + " -q")
    assert frozen(model) == before
    nb.run("%unfreeze -q model --all")
    assert not frozen(model)
