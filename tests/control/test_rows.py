"""`%recompute --rows` gives the results of the whole batch, or refuses."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import gpumagic

B, T, H = 7, 5, 8


class Around(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.linear = function, nn.Linear(H, H)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def after_a_layer(function):
    return lambda: (Around(lambda self, x: function(self.linear(x))), [torch.randn(B, T, H)], {})


def padding():
    return torch.arange(T) > torch.arange(B)[:, None] % T


INDEPENDENT = {
    "layers": lambda: (nn.Sequential(nn.Linear(H, H), nn.ReLU(True), nn.LayerNorm(H)), [torch.randn(B, T, H)], {}),
    "images": lambda: (
        nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.BatchNorm2d(4).eval(), nn.Flatten()
        ),
        [torch.randn(B, 3, B, B)],
        {},
    ),
    "masks by keyword": lambda: (
        nn.TransformerEncoderLayer(H, 2, 16, 0.0, batch_first=True),
        [torch.randn(B, T, H)],
        {"src_key_padding_mask": padding(), "src_mask": torch.ones(T, T).triu(1).bool()},
    ),
    "time first": lambda: (
        nn.TransformerEncoderLayer(H, 2, 16, 0.0),
        [torch.randn(T, B, H)],
        {"src_key_padding_mask": padding()},
    ),
    "a square mask": lambda: (
        nn.TransformerEncoderLayer(H, 2, 16, 0.0, batch_first=True),
        [torch.randn(B, B, H)],
        {"src_mask": torch.ones(B, B).triu(1).bool()},
    ),
    "lstm": lambda: (nn.LSTM(H, H, 2), [torch.randn(T, B, H), (torch.randn(2, B, H), torch.randn(2, B, H))], {}),
    "gru": lambda: (nn.GRU(H, H, batch_first=True), [torch.randn(B, T, H)], {}),
    "nested": lambda: (
        Around(lambda self, batch: {"a": SimpleNamespace(b=self.linear(batch["x"])), "scale": self.linear.bias.exp()}),
        [{"x": torch.randn(B, H), "name": "text"}],
        {},
    ),
    "tokens merged": after_a_layer(lambda x: x.view(-1, H).softmax(1)),
    "last token": after_a_layer(lambda x: x[torch.arange(len(x)), x.sum(2).argmax(1)]),
    "all rows by their count": after_a_layer(lambda x: x[: len(x), :4][:, 1:][0:]),
    "a class token": after_a_layer(lambda x: torch.cat([torch.ones(1, 1, H).repeat(len(x), 1, 1), x], 1)),
    "a check of all rows": after_a_layer(lambda x: x * 0 if x.isnan().any() else x),
}
MIXING = {
    "batch norm": lambda: (nn.Sequential(nn.Linear(H, H), nn.BatchNorm1d(H)), [torch.randn(B, H)], {}),
    "statistics": lambda: (Around(lambda self, x: self.linear(x) - x.mean(0)), [torch.randn(B, H)], {}),
    "a loss": after_a_layer(lambda x: x.square().mean()),
    "the largest": after_a_layer(lambda x: x / x.max()),
    "a count": after_a_layer(lambda x: x / (x > 0).sum()),
    "the batch size": after_a_layer(lambda x: x / x.numel()),
    "pairs": after_a_layer(lambda x: (x.flatten(1) @ x.flatten(1).T).sum(1)),
    "softmax": after_a_layer(lambda x: x.softmax(0).softmax(1)),
    "shifted": after_a_layer(lambda x: x + x.roll((1, 1), (0, 1))),
    "shuffled": after_a_layer(lambda x: x + x[torch.randperm(len(x))].cumsum(1)),
    "the first row": after_a_layer(lambda x: x - x[:1, :1]),
    "positions": after_a_layer(lambda x: x + torch.arange(x[..., 0].numel()).view(*x.shape[:2], 1)),
    "the first rows": after_a_layer(lambda x: x[:5, :4]),
    "the first rows alone": after_a_layer(lambda x: x[:5].cumsum(1)),
    "the last rows": after_a_layer(lambda x: x[-5:].cumsum(1)),
    "the first part": after_a_layer(lambda x: x.split(5)[0].cumsum(1)),
    "a table of positions": after_a_layer(lambda x: x.cumsum(1) + torch.ones(B, 1, H).cumsum(0)[: len(x)]),
    "a list beside it": after_a_layer(lambda x: (x.cumsum(1), x.argmax(2).tolist())),
    "an array beside it": after_a_layer(lambda x: {"x": x.cumsum(1), "copy": x.detach().numpy().copy()}),
    "a count beside it": after_a_layer(lambda x: (x.cumsum(1), x.numel())),
    "a wrong view": after_a_layer(lambda x: x.view(H, len(x), -1).sum(0)),
    "kept": lambda: (Around(lambda self, x: setattr(self, "last", y := self.linear(x)) or y), [torch.randn(B, H)], {}),
    "in place": lambda: (Around(lambda self, x: self.linear(x.mul_(2))), [torch.randn(B, H)], {}),
}


def leaves(value):
    if isinstance(value, torch.Tensor):
        return [value]
    items = (
        vars(value).values()
        if isinstance(value, SimpleNamespace)
        else value.values()
        if isinstance(value, dict)
        else value
    )
    return [each for item in items for each in leaves(item)]


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_outputs_and_gradients_are_those_of_the_whole_batch(name, rows):
    torch.manual_seed(0)
    plain, args, kwargs = INDEPENDENT[name]()
    model = copy.deepcopy(plain)
    gpumagic.recompute(model, rows=rows)
    found = []
    for each in (plain, model):
        outputs = leaves(each(*args, **kwargs))
        sum(output.flatten().cumsum(0).sin().mean() for output in outputs).backward()
        with torch.inference_mode():
            found.append((outputs, [weight.grad for weight in each.parameters()], leaves(each(*args, **kwargs))))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_affect_each_other_are_refused_before_anything_changes(name):
    model, args, kwargs = MIXING[name]()
    before, random = copy.deepcopy((model.state_dict(), args)), torch.get_rng_state()
    gpumagic.recompute(model, rows=2)
    with pytest.raises(RuntimeError, match=r"cannot take its rows in pieces, because .*--undo"):
        model(*args, **kwargs)
    torch.testing.assert_close((model.state_dict(), args), before)
    assert torch.equal(random, torch.get_rng_state())


def test_a_later_mode_that_mixes_rows_gets_the_whole_batch():
    plain, args, _ = MIXING["batch norm"]()
    model = copy.deepcopy(plain).eval()
    gpumagic.recompute(model, rows=2)
    model(*args)
    with pytest.warns(UserWarning, match="gets the whole batch"):
        torch.testing.assert_close(model.train()(*args), plain(*args))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.gpus("2GiB,2GiB")
@pytest.mark.parametrize("wrap", ["model", "nn.DataParallel(model)"])
def test_it_lowers_the_peak_under_autocast_and_can_be_undone(nb, wrap):
    nb.run(f"model = nn.Sequential(nn.Linear(64, 4096), nn.GELU(), nn.Linear(4096, 8)).cuda()\nnet = {wrap}")
    cell = "with torch.autocast('cuda'): loss = net(torch.ones(16384, 64).cuda()).sum()\nloss.backward()"
    peaks = []
    for line in ("", "%recompute -q net --rows 512", "%recompute -q --undo"):
        nb.run(line)
        peaks.append(nb.measure(cell)["devices"]["cuda:0"]["peak"])
    assert peaks[1] < peaks[0] / 3 and peaks[2] == pytest.approx(peaks[0], rel=0.1)
    assert "whole number" in nb.refusal("%recompute net --rows 0")


def test_the_batch_is_cut_and_not_a_table_that_comes_before_it():
    class Spread(nn.Module):
        def forward(self, roads, x):
            seen.append(len(x))
            return torch.einsum("ij,bjt->bit", roads, x)

    seen, model = [], Spread()
    gpumagic.recompute(model, rows=20)
    model(torch.ones(9, 9), torch.ones(50, 9, 4))
    assert seen[-3:] == [20, 20, 10]


@pytest.mark.parametrize("inner", [{}, {"rows": 1}, {"rows": 5}, {"layers": 1}], ids=str)
def test_a_part_may_have_a_remedy_of_its_own(inner):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Sequential(nn.Linear(70, 90), nn.GELU()), nn.Linear(90, 3))
    model, x = copy.deepcopy(plain), torch.randn(40, 70)
    gpumagic.recompute(model[0], **inner)
    gpumagic.recompute(model, rows=16)
    for each in (plain, model):
        each(x).square().mean().backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (plain, model)))
