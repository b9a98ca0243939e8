"""`chunked.rows` gives the results of the plain call, and `%gpufix` writes it where no layer holds the memory."""

import copy

import pytest
import torch
from torch import nn

from gpumagic import chunked

SPLIT = {
    "the nearest": lambda a, b: torch.topk(a @ b.T, 3),
    "all differences": lambda a, b: (a[:, None] - b[None]).norm(dim=2).amin(1),
    "the nearest of each column": lambda a, b: (a @ b.T).amax(0),
    "merged rows": lambda a, b: {"scores": (a.view(-1, 2).sin() * b[0, :2]), "shared": b.sum()},
}
WHOLE = {
    "a loss": lambda a, b: (a @ b.T).square().mean(),
    "both ways": lambda a, b: (a @ b.T).softmax(0).softmax(1),
}


def floats_in(result):
    tensors = result.values() if isinstance(result, dict) else [result] if torch.is_tensor(result) else result
    return [each for each in tensors if each.is_floating_point()]


@pytest.mark.parametrize("pieces", [1, 4, 100])
@pytest.mark.parametrize("name", SPLIT)
@pytest.mark.filterwarnings("error")
def test_results_and_gradients_are_those_of_the_plain_call(name, pieces):
    torch.manual_seed(0)
    operands = torch.randn(23, 6, requires_grad=True), torch.randn(37, 6, requires_grad=True)
    found = []
    for function in (SPLIT[name], lambda *each: chunked.rows(SPLIT[name], *each, pieces=pieces)):
        result = function(*operands)
        loss = sum(each.flatten().cumsum(0).sin().sum() for each in floats_in(result))
        with torch.inference_mode():
            found.append((result, function(*(each + 0 for each in operands)), torch.autograd.grad(loss, operands)))
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", WHOLE)
def test_rows_that_affect_each_other_go_whole(name):
    a, b = torch.randn(23, 6), torch.randn(37, 6)
    with pytest.warns(UserWarning, match="all rows at once, because"):
        assert torch.equal(chunked.rows(WHOLE[name], a, b, pieces=4), WHOLE[name](a, b))


@pytest.mark.parametrize("is_passed", [False, True])
def test_the_rehearsal_leaves_no_trace_in_a_model(is_passed):
    plain, x = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)), torch.randn(23, 6)
    model = copy.deepcopy(plain)
    call = (lambda net, x: net(x), model, x) if is_passed else (lambda x: model(x), x)
    with pytest.warns(UserWarning, match="all rows at once"):
        torch.testing.assert_close(chunked.rows(*call, pieces=4), plain(x))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_the_rehearsal_writes_to_no_variable():
    total, x = torch.zeros(1024, 1024), torch.randn(23, 1024)
    with pytest.warns(UserWarning, match="in place"):
        chunked.rows(lambda x: (total.add_(1), x * 2)[1], x, pieces=4)
    assert total.eq(1).all()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="pieces should be a whole number"):
        chunked.rows(torch.sin, torch.ones(4), pieces=0)
    with pytest.raises(TypeError, match="Use a `lambda`"):
        chunked.rows(torch.ones(4), pieces=2)


LINES = {
    "a search": "with torch.inference_mode():\n    result = torch.topk(x[:4000] @ x.T, k=5).values",
    "a loss with a mean around it": "result = (x[:500, None] - model(x)[None, :9000]).norm(dim=2).amin(1).mean()\n"
    "result.backward()\nresult = [result, model.weight.grad]",
}


@pytest.mark.slow
@pytest.mark.gpus("1GiB")
@pytest.mark.usefixtures("warm_child")
@pytest.mark.parametrize("name", LINES)
def test_gpufix_takes_a_line_in_pieces(nb, name):
    setup = "torch.manual_seed(0)\nmodel, x = nn.Linear(64, 64).to(DEVICE), torch.randn({}, 64).to(DEVICE)"
    nb.run(f"DEVICE = 'cuda'\n{setup.format(80_000)}")
    assert isinstance(nb.attempt(LINES[name]).error_in_exec, torch.OutOfMemoryError)
    nb.run("%gpufix -q -v fix")
    fix = nb.ns["fix"]
    assert fix.fits and [(each.kind, each.proof) for each in fix.changes] == [("line-in-pieces", "rounding")]
    nb.run(fix.cell)
    results = []
    for cell in (LINES[name], fix.cell):
        nb.run(f"DEVICE = 'cpu'\n{setup.format(600)}\n{cell}")
        results.append(nb.ns["result"])
    torch.testing.assert_close(*results)


@pytest.mark.gpus("1GiB")
def test_without_a_graph_the_result_exists_once():
    x = torch.ones(64, 2**20, device="cuda")
    with torch.no_grad():
        chunked.rows(lambda x: (x + 1).sin(), x, pieces=16)
    assert torch.cuda.max_memory_allocated() < 2.3 * x.nbytes


def test_no_rehearsal_leaves_one_of_two_batches_whole():
    def score(tokens):
        seen.append(tokens.numel())
        return tokens.sin().sum(1)

    seen, chosen, rejected = [], torch.randn(16, 129), torch.randn(16, 129)
    found = chunked.rows(lambda a, b: score(a) - score(b), chosen, rejected, pieces=4)
    assert max(seen) == 4 * 129
    torch.testing.assert_close(found, score(chosen) - score(rejected))


def test_no_rehearsal_cuts_only_the_labels_of_a_bank():
    def nearest_labels(queries, bank, labels):
        seen.append((scores := queries @ bank).numel())
        return labels[scores.topk(5).indices]

    seen, operands = [], (torch.randn(40, 8), torch.randn(8, 300), torch.arange(300))
    found = chunked.rows(nearest_labels, *operands, pieces=4)
    assert max(seen) == 10 * 300 and torch.equal(found, nearest_labels(*operands))
