"""`%recompute --logits`: whatever is done with the logits gives what it gave, and a loss never holds all of them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpumagic
from tests.notebook import MiB, rise

WORDS = 50


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 8)

    def forward(self, ids):
        return self.embed(ids).tanh() @ self.embed.weight.T


class Biased(Tied):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(1, WORDS))

    def forward(self, ids):
        return super().forward(ids) + self.bias


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, logits):
        return logits * 2

    @staticmethod
    def backward(context, gradient):
        return -gradient


def changed_in_place(logits, y):
    view, scaled = logits.view(-1, WORDS), logits / 2
    logits[..., 3] = -5.0
    return F.cross_entropy(view, y.flatten()) + F.cross_entropy(scaled.mT, y)


def read_without_autograd_first(logits, y):
    with torch.no_grad():
        logits.exp()
    return F.cross_entropy(logits.mT, y)


IN_PIECES = {
    "flat": lambda logits, y: F.cross_entropy(logits.view(-1, logits.size(-1)), y.view(-1)),
    "shifted": lambda logits, y: F.cross_entropy(logits[..., :-1, :].contiguous().flatten(0, 1), y[:, 1:].flatten()),
    "classes second": lambda logits, y: nn.CrossEntropyLoss(label_smoothing=0.1)(logits.transpose(1, 2), y),
    "weighted": lambda logits, y: F.cross_entropy(logits.permute(0, 2, 1), y, torch.arange(1.0, WORDS + 1)),
    "masked": lambda logits, y: F.cross_entropy(logits[y >= 0].float(), y[y >= 0], reduction="sum"),
    "capped": lambda logits, y: F.nll_loss(F.log_softmax(3 * torch.tanh(logits / 3), dim=-1).mT, y),
    "by token": lambda logits, y: F.cross_entropy(logits.mT, y, reduction="none").sum(1).square().mean(),
    "z-loss": lambda logits, y: logits.logsumexp(-1).square().mean(),
}
WHOLE = {
    "one class": lambda logits, y: logits[:, :, 3].sum() + logits[..., :7].mean(),
    "across rows": lambda logits, y: logits.log_softmax(1).mean() + logits.view(-1).std(),
    "soft targets": lambda logits, y: F.cross_entropy(logits.mT, logits.detach().flip(0).softmax(-1).mT),
    "by place": lambda logits, y: F.cross_entropy((logits + torch.randn(7, WORDS)).mT, y),
    "by row": lambda logits, y: (logits.mT + torch.randn(7)).square().mean(),
    "own function": lambda logits, y: Reversed.apply(logits).square().mean(),
    "in place": changed_in_place,
    "read first": read_without_autograd_first,
}


@pytest.mark.parametrize("make", [Tied, Biased, lambda: nn.Sequential(nn.Embedding(WORDS, 8), nn.Linear(8, WORDS))])
@pytest.mark.parametrize("use", [*IN_PIECES, *WHOLE])
def test_every_use_gives_the_same_values(make, use):
    results = []
    for in_pieces in (False, True):
        torch.manual_seed(0)
        model, ids = make(), torch.randint(WORDS, (3, 7))
        if in_pieces:
            gpumagic.recompute(model, logits=4)
        logits = model(ids)
        loss = (IN_PIECES | WHOLE)[use](logits, ids.masked_fill(ids < 20, -100))
        loss.backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
        best = logits.argmax(-1)
        assert not in_pieces or (logits.promise.value is None) == (use in IN_PIECES)
        results.append([loss, best, logits + 0, *model.parameters()])  # The logits are those from before the step.
    torch.testing.assert_close(*results)


def test_under_autocast_and_inference_mode():
    model, x, y = nn.Linear(8, WORDS), torch.randn(20, 8), torch.randint(WORDS, (20,))
    results = []
    for rows in (None, 4):
        gpumagic.recompute(model, logits=rows, undo=not rows)
        with torch.inference_mode(), torch.autocast("cpu"):
            logits = model(x)
            loss = F.cross_entropy(logits, y)
        results.append([loss, logits.cpu()])
    torch.testing.assert_close(*results)
    with pytest.raises(ValueError, match="no linear layer"):
        gpumagic.recompute(nn.ReLU(), logits=4)


@pytest.mark.gpus("2GiB,2GiB")
def test_the_logits_are_never_whole_on_a_gpu(nb):
    nb.run("""
    model = nn.Sequential(nn.Embedding(8192, 16), nn.Linear(16, 8192)).cuda()
    ids, scaler = torch.ones(8, 1024, dtype=torch.long).cuda(), torch.amp.GradScaler()
    def step(model):
        with torch.autocast("cuda"):
            loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        scaler.scale(loss).backward()
    step(model)
    """)
    whole = rise(nb.measure("step(model)"), "cuda:0")
    assert "512 rows at a time" in nb.text("%recompute model[1] --logits 512")
    assert rise(nb.measure("step(model)"), "cuda:0") < 64 * MiB < 384 * MiB < whole
    nb.run("model.zero_grad()\nstep(nn.DataParallel(model))")
    assert nb.value("model[0].weight.grad.shape") == (8192, 16)
