"""`%offload` and `%recompute`."""

import copy
import pickle

import pytest
import torch
from torch import nn

import gpumagic
from tests import machine
from tests.notebook import FOUR_PARTS, MiB, rise

TAGGER = """
model = nn.Sequential(nn.Linear(8, 32), nn.Sequential(nn.Linear(32, 50_000), nn.LogSoftmax(-1))).cuda()
optimizer, criterion = torch.optim.Adam(model.parameters(), **OPTIONS), nn.NLLLoss()
x, y = torch.ones(ROWS, 8).cuda(), torch.zeros(ROWS, dtype=torch.long).cuda()
scaler = torch.amp.GradScaler(enabled=AMP)

def step():
    optimizer.zero_grad()
    with torch.autocast("cuda", enabled=AMP):
        loss = criterion(model(x), y)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
"""


def blocks(width=64):
    def block():
        layers = nn.utils.spectral_norm(nn.Linear(width, 4 * width)), nn.BatchNorm1d(4 * width), nn.GELU(), nn.Dropout()
        return nn.Sequential(*layers, nn.Linear(4 * width, width))

    torch.manual_seed(0)
    return nn.Sequential(*(block() for _ in range(8)))


def after_a_step(model, device="cpu"):
    torch.manual_seed(1)
    model(torch.randn(16, 64).to(device)).square().mean().backward()
    return [*(weight.grad for weight in model.parameters() if weight.requires_grad), *model.buffers(), torch.rand(1)]


@pytest.mark.parametrize("frozen", [False, True])
def test_recomputing_is_bit_identical_and_statistics_move_once(frozen):
    plain, model = blocks(), blocks()
    for each in (plain, model) if frozen else ():
        gpumagic.freeze(each[0])
    gpumagic.recompute(model, "*")
    gpumagic.recompute(model, "*")
    gpumagic.offload(model, "*", saved=True)
    twins = [model, copy.deepcopy(model), *([] if frozen else [pickle.loads(pickle.dumps(model))])]
    expected = after_a_step(plain)
    for twin in twins:
        assert all(map(torch.equal, after_a_step(twin), expected))
        assert list(twin.state_dict()) == list(plain.state_dict())
        assert "recomputed" in repr(gpumagic.recompute())
    gpumagic.recompute(model, undo=True)
    gpumagic.offload(model, undo=True)
    assert [type(module) for module in model.modules()] == [type(module) for module in plain.modules()]


def test_recomputing_eight_blocks_takes_the_peak_below_40_percent(nb, device):
    nb.ns["model"] = blocks().to(device)
    cell = "model(torch.ones(8192, 64, device=DEVICE)).sum().backward()"
    nb.run(cell)
    before = rise(nb.measure(cell), device)
    assert "Recomputing `model[0:8]`" in nb.text("%recompute model.*")
    assert rise(nb.measure(cell), device) < 0.4 * before


@pytest.mark.gpus(count=2)
@pytest.mark.parametrize("magic", ["%recompute -q model.*", "%offload -q model.* --saved"])
def test_under_data_parallel(nb, magic):
    nb.run(FOUR_PARTS + "model = nn.DataParallel(Net(4096)).cuda()")
    cell = "model(torch.ones(4096, 16).cuda()).sum().backward()"
    before = nb.measure(cell)["devices"]["cuda:1"]["peak"]
    nb.run(magic)
    assert nb.measure(cell)["devices"]["cuda:1"]["peak"] < 0.7 * before
    assert "out from under `model` (DataParallel)" in nb.refusal("%offload model.a")
    nb.run("inner = model.module")
    assert "--saved" in nb.refusal("%offload inner.a")


@pytest.mark.gpus
def test_offloading_a_softmax_head_takes_the_peak_below_a_tenth(nb):
    nb.run("OPTIONS, AMP, ROWS = {}, False, 768" + TAGGER)
    before = nb.measure("step()")["devices"]["cuda:0"]["peak"]
    nb.run("%offload model[1] criterion --keep-output")
    assert nb.measure("step()")["devices"]["cuda:0"]["peak"] < 0.1 * before
    assert "`criterion`: offloaded to cpu, output kept there" in nb.text("%offload")


@pytest.mark.gpus(count=2)
@pytest.mark.parametrize("to", ["cpu", "cuda:1"])
@pytest.mark.parametrize(
    ("options", "amp"), [("{}", False), ("{'fused': True}", False), ("{'fused': True}", True), ("{}", True)]
)
def test_an_offloaded_part_trains_with_the_same_optimizer_and_comes_back(nb, to, options, amp):
    nb.run(f"OPTIONS, AMP, ROWS = {options}, {amp}, 4{TAGGER}step()")
    weight, optimizer = nb.ns["model"][1][0].weight, nb.ns["optimizer"]

    def places():
        return {str(each.device) for each in (weight, weight.grad, optimizer.state[weight]["exp_avg"])}

    nb.run(f"%offload model[1] --to {to}\n%offload model[1] --to {to}\nmodel.cuda()\nstep()\noutput = model(x)")
    assert places() == {to}
    assert nb.ns["model"][1][0].weight is weight and str(nb.ns["output"].device) == "cuda:0"
    nb.run("del output\n%offload model --undo\nstep()")
    assert places() == {"cuda:0"}


@pytest.mark.gpus
def test_nested_inputs_and_outputs_move(nb):
    nb.run("""
    import collections, dataclasses
    Pair = collections.namedtuple("Pair", "a b")
    @dataclasses.dataclass
    class Box:
        value: object
    class Part(nn.Linear):
        def forward(self, pair, *, extra):
            out = [Box(super().forward(pair.a + extra["x"][0]))]
            return {"out": out, "seen": pair.a.device.type, "same": pair.a is pair.b}
    part, x = Part(4, 4).cuda(), torch.ones(4).cuda()
    %offload part
    result = part(Pair(x, x), extra={"x": (x,)})
    """)
    result = nb.ns["result"]
    assert (result["seen"], result["same"], result["out"][0].value.device.type) == ("cpu", True, "cuda")


@pytest.mark.gpus("2GiB,400MiB")
@pytest.mark.parametrize(
    ("setup", "line", "words"),
    [
        ("model[1].weight = model[0].weight", "model[1]", "Cannot split tied weights: `model[0].weight`"),
        ("", "model[0] model[1] --to cuda:1", "which has 100 MiB free"),
        ("", "model[0] --to cuda:7", "This machine has cpu, cuda:0 and cuda:1"),
        ("", "model[0] --to moon", "not a device"),
        ("", "model[0].weight", "only a module"),
        ("", "model[0] --saved --keep-output", "Leave out"),
        ("optimizer = torch.optim.LBFGS(model.parameters())", "model[0]", "LBFGS"),
        ("optimizer = torch.optim.Adam(model.parameters(), capturable=True)", "model[0]", "capturable"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_changes(nb, setup, line, words):
    nb.run(
        f"model = nn.Sequential(nn.Linear(4096, 4096, device='cuda'), nn.Linear(4096, 4096, device='cuda'))\n{setup}"
    )
    before = torch.cuda.memory_allocated()
    assert words in nb.refusal(f"%offload {line}")
    assert torch.cuda.memory_allocated() == before >= 64 * MiB
    assert "not in force anywhere" in nb.text("%offload")


@pytest.mark.gpus
@pytest.mark.skipif(machine.on_stand_ins(), reason="stand-in GPUs compute nothing")
@pytest.mark.parametrize(
    "remedy", [gpumagic.offload, gpumagic.recompute, lambda *parts: gpumagic.offload(*parts, saved=True)]
)
def test_gradients_on_a_gpu_match_the_cpus(remedy):
    plain, model = (blocks() for _ in range(2))
    for module in (*plain.modules(), *model.modules()):
        module.p = 0.0  # The CPU and a GPU draw different dropout masks.
    remedy(model.cuda(), "[2:5]")
    for found, expected in zip(after_a_step(model, "cuda"), after_a_step(plain), strict=True):
        torch.testing.assert_close(found.cpu(), expected, rtol=1e-3, atol=1e-4)
