"""Whatever a block does, `%recompute` and `%offload` change no result, or say why they cannot work."""

import copy
import gc
import os
import random
import types
import weakref

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import gpumagic

CALLS, LOG = 0, []


def pop(block, h, skips, extra):
    return h + skips.pop() if skips else h


def push(block, h, skips, extra):
    skips.append(h.sin())
    return h


def add_to_dictionary(block, h, skips, extra):
    extra["loss"] += h.square().mean()
    return h


def count_in_object(block, h, skips, extra):
    extra["state"].count += 1
    return h * extra["state"].count


def change_an_argument(block, h, skips, extra):
    return h * extra["scale"].mul_(0.9).clone()


def rebind_buffer(block, h, *_):
    block.center = 0.5 * block.center + 0.5 * h.detach().mean(0)
    return h - block.center


def write_buffer_data(block, h, *_):
    block.center.data.add_(h.detach().mean(0))
    return h + block.center


def count_in_attribute(block, h, *_):
    block.calls += 1
    block.history.append(block.calls)
    return h * len(block.history) / block.calls**2


def count_in_global(block, h, *_):
    global CALLS
    CALLS += 1
    LOG.append(CALLS)
    return h / (CALLS + len(LOG))


STEPS = [
    pop,
    push,
    add_to_dictionary,
    count_in_object,
    change_an_argument,
    rebind_buffer,
    write_buffer_data,
    count_in_attribute,
    count_in_global,
    lambda block, h, *_: block.norm(h),
    lambda block, h, *_: nn.functional.dropout(h, 0.3),
    lambda block, h, *_: nn.functional.rrelu(h, training=True),
    lambda block, h, *_: h * random.random(),
    lambda block, h, *_: h * numpy.random.rand(),
    lambda block, h, *_: h * block.rng.random(),
    lambda block, h, *_: h * torch.rand(8, generator=block.generator),
    lambda block, h, *_: h * torch.autograd.grad(h.sin().sum(), h, create_graph=True)[0],
]


class Block(nn.Module):
    def __init__(self, steps=(), works_in_place=False, last=torch.tanh):
        super().__init__()
        self.steps, self.works_in_place, self.last = list(steps), works_in_place, last
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.register_buffer("center", torch.zeros(8))
        self.calls, self.history = 0, []
        self.generator, self.rng = torch.Generator().manual_seed(3), numpy.random.default_rng(3)

    def forward(self, x, skips=None, *, extra=None):
        h = self.linear(x.relu_() if self.works_in_place else x)
        for step in self.steps:
            h = step(self, h, skips, extra)
        return self.last(h)


def outcome(blocks, remedy):
    """Everything that two training steps leave behind."""
    global CALLS
    CALLS, LOG[:] = 0, []
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
    model = nn.ModuleList(Block(*each) for each in blocks)
    remedy(model)
    seen = []
    for _ in range(2):
        x = torch.randn(6, 8, requires_grad=True)
        h, skips = x * 1, [x * 2, x * 3]
        extra = {"loss": 0, "state": types.SimpleNamespace(count=0), "scale": torch.ones(8)}
        for block in [*model, model[0]]:
            h = block(h, skips, extra=extra) + h
        loss = h.square().mean() + extra["loss"] + sum(skip.sum() for skip in skips)
        loss.backward()
        seen += [loss, x.grad, extra["scale"], extra["state"].count, len(skips)]
    seen += [*(weight.grad for weight in model.parameters()), *model.buffers(), CALLS, len(LOG)]
    seen += [
        (each.calls, len(each.history), each.rng.random(), torch.rand(1, generator=each.generator)) for each in model
    ]
    return [*seen, torch.rand(1), random.random(), numpy.random.rand()]


REMEDIES = {
    "recompute": lambda model: gpumagic.recompute(model, "*"),
    "nested": lambda model: (gpumagic.recompute(model, "*"), gpumagic.recompute(model, "*.linear", "*.norm")),
    "offload": lambda model: gpumagic.offload(model, "*"),
    "saved": lambda model: gpumagic.offload(model, "*", saved=True),
    "both": lambda model: (gpumagic.recompute(model, "*"), gpumagic.offload(model, "*", saved=True)),
}


@pytest.mark.parametrize("remedy", REMEDIES)
@given(st.lists(st.tuples(st.lists(st.sampled_from(STEPS), max_size=4), st.booleans()), min_size=1, max_size=3))
def test_generated_blocks_give_the_same_results(remedy, blocks):
    torch.testing.assert_close(outcome(blocks, REMEDIES[remedy]), outcome(blocks, bool), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("step", STEPS)
def test_each_kind_of_step_is_recomputed_exactly(step):
    blocks = [([step], False, lambda h: h)] * 2
    torch.testing.assert_close(outcome(blocks, REMEDIES["recompute"]), outcome(blocks, bool), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda block, h, *_: h * int.from_bytes(os.urandom(3), "big") / 2**24, "other values"),
        (lambda block, h, *_: h[:, numpy.random.default_rng().permutation(numpy.tile(range(8), 9))], "other values"),
        (lambda block, h, *_, turns=iter(range(9)): h.exp() if next(turns) else h, "another path"),  # noqa: B008
    ],
)
def test_what_cannot_be_repeated_is_an_error_that_names_the_module(step, words):
    model = nn.Sequential(Block([step]), nn.Linear(1, 1))
    gpumagic.recompute(model[0])
    with pytest.raises(RuntimeError, match=rf"Cannot recompute `model\[0\]` \(Block\), because .*{words}"):
        model[0](torch.randn(6, 8)).sum().backward()


@pytest.mark.parametrize("remedy", ["recompute", "saved"])
def test_a_later_change_in_place_is_never_silent(remedy):
    model, x = nn.ModuleList([Block(), Block()]), torch.randn(6, 8)
    REMEDIES[remedy](model)
    x += model[0](x)
    with pytest.raises(RuntimeError, match=r"`model\[0\]`.* changed in place"):
        x.sum().backward()


def test_a_graph_that_is_dropped_frees_the_callers_containers():
    model = nn.ModuleList([Block([push]), Block()])
    gpumagic.recompute(model, "*")
    gc.disable()
    model[0](torch.randn(6, 8), skips := [])
    kept = weakref.ref(skips[0])
    del skips
    assert kept() is None


@pytest.mark.parametrize("remedy", REMEDIES)
def test_no_tensor_waits_for_the_collector(remedy):
    outcome([(STEPS[:12], True)], REMEDIES[remedy])
    gc.collect(), gc.set_debug(gc.DEBUG_SAVEALL)
    outcome([(STEPS[:12], True)], REMEDIES[remedy])
    gc.collect()
    assert not [each for each in gc.garbage if isinstance(each, torch.Tensor)]


@pytest.mark.parametrize("steps", [[], [count_in_attribute, add_to_dictionary]])
def test_under_the_compiler(steps):
    def gradient(remedy):
        torch.manual_seed(0)
        model, extra = nn.ModuleList([Block(steps), Block()]), {"loss": 0}
        remedy(model)
        run = torch.compile(lambda x: model[0](x, extra=extra), backend="aot_eager", fullgraph=not steps)
        (run(torch.randn(6, 8)).sum() + extra["loss"]).backward()
        return model[0].linear.weight.grad, model[0].calls

    torch.testing.assert_close(gradient(REMEDIES["recompute"]), gradient(bool))


@pytest.mark.gpus
def test_what_an_offloaded_block_does_to_its_arguments_reaches_the_caller():
    model = nn.ModuleList([Block([pop, push, add_to_dictionary], works_in_place=True)]).cuda()
    gpumagic.offload(model[0])
    x, first = torch.ones(6, 8).cuda(), torch.ones(6, 8).cuda()
    skips, extra = [first, x * 2], {"loss": 0}
    model[0](x, skips, extra=extra)
    assert skips[0] is first and x._version == 1
    assert all(each.is_cuda and each.requires_grad for each in (skips[1], extra["loss"]))


def test_parametrizations_come_and_go_in_any_order():
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(8, 8)), nn.Linear(8, 8), nn.LazyLinear(8))
    gpumagic.recompute(model, "*")
    parametrizations.weight_norm(model[1])
    model(torch.ones(8)).sum().backward()
    twin = copy.deepcopy(model)
    gpumagic.recompute(model[1], undo=True)
    for layer in model[:2]:
        parametrize.remove_parametrizations(layer, "weight")
    assert [type(layer) is nn.Linear for layer in model] == [False, True, False]
    assert all(hasattr(layer, "_gpumagic_original") for layer in twin)
    gpumagic.recompute(model, undo=True)
    assert {type(layer) for layer in model} == {nn.Linear}
