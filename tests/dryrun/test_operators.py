"""A simulation takes and refuses what a GPU does, and gets the sizes that follow from known values."""

import json

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("warm_child")]
TENSORS = """
def on(*shape, dtype=torch.float): return torch.ones(shape, dtype=dtype, device="cuda")
def half(*shape): return on(*shape, dtype=torch.half)
def long(*shape): return torch.zeros(shape, dtype=torch.long, device="cuda")
def host(*shape): return torch.ones(shape)
def outcome(line):
    try:
        value = eval(line)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return "error"
    values = value if isinstance(value, tuple | list) else [value]
    return [[list(each.shape), str(each.dtype), each.device.type] for each in values]
def inferring(function):
    with torch.inference_mode():
        return function()
N = 600
"""
MIXTURES = """
on(N, N) @ half(N, N)
F.linear(half(N, N), on(N, N))
F.linear(on(N, N), on(N, N), half(N))
F.linear(on(2, N, N).double(), on(N, N), on(N))
torch.bmm(on(2, N, N), half(2, N, N))
torch.baddbmm(half(2, N, N), on(2, N, N), on(2, N, N))
on(N, N) @ half(N)
torch.dot(on(N * N), half(N * N))
long(N, N) @ long(N, N)
torch.einsum("ij,jk->ik", on(N, N), half(N, N))
F.conv2d(half(1, 3, N, N), on(8, 3, 3, 3))
F.conv2d(on(1, 3, N, N), on(8, 3, 3, 3), half(8))
F.conv2d(on(1, 3, N, N).byte(), on(8, 3, 3, 3))
F.conv2d(host(1, 3, N, N), on(8, 3, 3, 3))
F.conv_transpose2d(half(1, 3, N, N), on(3, 8, 3, 3))
F.layer_norm(half(N, N), (N,), on(N), on(N))
F.layer_norm(on(N, N), (N,), half(N), half(N))
F.group_norm(half(2, 8, N, N), 2, on(8), on(8))
F.batch_norm(half(2, 8, N, N), on(8), on(8), on(8), on(8))
F.batch_norm(on(2, 8, N, N).double(), on(8), on(8), on(8), on(8))
F.scaled_dot_product_attention(half(1, 2, N, 64), on(1, 2, N, 64), on(1, 2, N, 64))
F.embedding(on(N, N), on(9, 9))
F.embedding(host(N, N).long(), on(9, 9))
F.cross_entropy(on(N, N), on(N))
F.cross_entropy(on(N, N), long(N).int())
F.cross_entropy(half(N, N), long(N), on(N))
F.cross_entropy(on(N, N), host(N).long())
F.binary_cross_entropy(on(N, N), long(N, N))
F.binary_cross_entropy(on(N, N), on(N, N).double())
F.binary_cross_entropy_with_logits(on(N, N), long(N, N))
F.mse_loss(on(N, N), half(N, N))
torch.autocast("cuda")(F.binary_cross_entropy)(half(N, N), half(N, N))
torch.autocast("cuda")(F.linear)(half(N, N), on(N, N))
F.softmax(long(N, N), 1)
long(N, N).mean()
long(N, N).add_(on(N, N))
on(N, N).gather(1, on(N, N))
on(N, N).masked_fill(on(N, N), 0)
on(N, N).scatter_add(1, long(N, N), half(N, N))
on(N, N).index_add(0, long(N), half(N, N))
on(N, N).index_put_((long(N),), half(N, N))
on(N, N).index_select(0, host(N).long())
on(N, N)[host(N).long()]
host(N, N)[long(N)]
on(N, N) + host(N, N)
on(N, N) + host()
host(N, N) + on()
torch.cat([on(N, N), half(N, N)])
torch.cat([on(N, N), host(N, N)])
torch.stack([on(), host()])
torch.where(on(N, N) > 0, on(N, N), half(N, N))
torch.lerp(on(N, N), half(N, N), 0.5)
F.grid_sample(half(1, 3, N, N), on(1, N, N, 2), align_corners=False)
F.prelu(half(N, N), on(1))
F.ctc_loss(on(N, 4, N), long(4, 9) + 1, torch.full((4,), N), torch.full((4,), 9))
F.ctc_loss(on(N, 4, N), host(36).long(), torch.full((4,), N), torch.full((4,), 9), reduction="none")
F.logsigmoid(on(4, 5))
F.batch_norm(on(4, 5), on(5), on(5))
nn.LSTM(8, 8).cuda()(half(N, 2, 8))[0]
nn.LSTM(8, 8).cuda()(host(N, 2, 8))[0]
nn.GRU(8, 8).cuda()(on(N, 2, 8), host(1, 2, 8))[0]
on(N, N).requires_grad_().cpu().numpy()
on(N, N).numpy()
inferring(lambda: host(N, N).cuda())
inferring(lambda: host(2, 2).to("cuda", torch.half))
inferring(lambda: host(2, 2).to(device="cuda:0", non_blocking=True))
inferring(lambda: on(N, N).cpu())
inferring(lambda: on(2, 2).cpu().float())
inferring(lambda: on(N, N).half())
inferring(lambda: on(N, N).to(half(1)))
inferring(lambda: host(2, 2).to(half(1)))
inferring(lambda: host(2, 2).type_as(half(1)))
inferring(lambda: on(N, N).type_as(host(1)))
inferring(lambda: on(N, N).type(torch.LongTensor))
inferring(lambda: torch.tensor([1.0, 2.0], device="cuda"))
inferring(lambda: torch.as_tensor(on(N, N), dtype=torch.half))
inferring(lambda: nn.Linear(N, N).cuda().half()(half(N, N)))
inferring(lambda: torch.from_numpy(host(N, N).numpy()).to(0))
inferring(lambda: torch.zeros_like(host(2, 2), device="cuda"))
inferring(lambda: on(2) if (host(3) == 0).any() else on(3))
"""
KNOWN = """
def ids(): return torch.tensor([3, 1, 1, 0, 3, 3], device=DEVICE)
def wide(): return torch.randn(6, 9000, device=DEVICE)
"""
SIZED_BY_VALUES = """
ids().nonzero()
torch.where(ids() > 0)
torch.argwhere(ids())
ids().unique(return_counts=True, return_inverse=True)
ids().view(3, 2).unique(dim=0)
ids().unique_consecutive()
ids().bincount()
ids().bincount(wide()[:, 0])
wide()[ids() > 0]
wide()[ids() > 0, 1:]
wide().T[:, ids() > 0]
wide().masked_select(ids()[:, None] > 0)
wide().repeat_interleave(ids(), 0)
torch.repeat_interleave(ids())
F.one_hot(ids())
wide().split(ids().bincount().tolist())
wide().tensor_split(torch.tensor([1, 4]))
wide()[: ids().max()]
wide().narrow(0, ids()[1], 2)
torch.zeros(ids().sum(), 4, device=DEVICE)
torch.arange(ids().max(), device=DEVICE)
wide().topk(ids().max().item())
wide().index_put_((ids() > 0,), wide()[:5])
wide()[torch.isin(ids(), ids()[:1])]
wide()[ids().cumsum(0) < 6]
wide()[(ids() > 0).cpu().numpy()]
torch.autograd.grad((lambda x: globals().update(x=x) or x[ids() > 0].sum())(wide().requires_grad_()), x)
torch.autograd.grad((lambda x: globals().update(x=x) or x.masked_select(ids()[:, None] > 0).sum())(wide().requires_grad_()), x)
nn.utils.rnn.pack_padded_sequence(wide()[..., None], ids().cpu() + 1, True, False).data
torch.combinations(ids())
"""


def differences(nb, lines, expected):
    """What a simulation finds comes back as its assumptions."""
    nb.ns.update(lines=lines, expected=expected)
    code = """
    mentioned = on, half, long, host, inferring, N, F, nn, ids, wide, DEVICE
    found = {line: outcome(line) for line in lines}
    import sys
    for line in lines:
        if found[line] != expected[line]:
            sys.modules["gpumagic.dryrun.world"].world.assume(f"{line}: {found[line]} for {expected[line]}")
    """
    return "\n".join(nb.measure(code, "--on 11GiB")["assumptions"])


@pytest.mark.gpus("11GiB")
def test_dtypes_and_devices_mix_only_where_they_do_on_a_gpu(nb):
    nb.run(TENSORS + KNOWN)
    lines = MIXTURES.strip().split("\n")
    expected = {line: nb.ns["outcome"](line) for line in lines}
    assert 30 < list(expected.values()).count("error") < len(lines) - 20
    assert not (found := differences(nb, lines, expected)), found


@pytest.mark.parametrize("mode", ["torch.enable_grad", "torch.inference_mode"])
def test_sizes_that_follow_from_known_values_are_those_of_the_cpu(nb, mode):
    nb.run(f"{TENSORS}{KNOWN}outcome = {mode}()(outcome)")
    lines = [line for line in SIZED_BY_VALUES.strip().split("\n") if "autograd" not in line or "enable" in mode]
    expected = {line: nb.ns["outcome"](line) for line in lines}
    assert "error" not in expected.values()
    nb.ns["DEVICE"] = "cuda"
    expected = json.loads(json.dumps(expected).replace('"cpu"]', '"cuda"]'))
    assert not (found := differences(nb, lines, expected)), found


@pytest.mark.parametrize(
    ("line", "is_sure"),
    [
        ("classes.bincount(minlength=5000)", True),
        ("classes.view(-1, 2).unique(dim=0)", True),
        ("scores.index_fill(0, classes, scores.max()).sum().backward()", True),
        ("scores.repeat_interleave(classes, 0, output_size=900)", True),
        ("F.ctc_loss(scores.view(150, 4, -1), classes.view(4, -1), classes[:4].cpu(), classes[:4]).backward()", True),
        ("scores.repeat_interleave(classes, 0)", False),
    ],
)
def test_sizes_that_follow_from_unknown_values_do_not_stop_the_simulation(nb, line, is_sure):
    code = f"scores = torch.randn(600, 600, device='cuda', requires_grad=True)\nclasses = scores.argmax(1)\n{line}"
    report = nb.measure(code, "--on T4")
    assert report["devices"]["cuda:0"]["peak"] > 600 * 600 * 4
    assert bool(report["assumptions"]) is not is_sure


def test_an_operator_that_runs_out_at_its_second_result_keeps_nothing(nb):
    code = "x = torch.ones(2**25, device='cuda', requires_grad=True)\nF.dropout(x)"
    report = nb.measure(code, "--on 270MiB --context 0")
    assert report["failure"]["requested"] == 2**25 and report["devices"]["cuda:0"]["end"] == 2**27


@pytest.mark.gpus("4GiB")
@pytest.mark.parametrize("x", ["on(64, 32, 48, 48)", "on(64, 48, 48, 32).permute(0, 3, 1, 2)", "on(4096, 256, 4)"])
def test_group_norm_needs_what_it_does_on_a_gpu(nb, x):
    nb.run(TENSORS)
    code = f"x = {x}.requires_grad_()\nnn.GroupNorm(8, x.size(1)).cuda()(x).square().sum().backward()"
    predicted = nb.measure(code, "--on 4GiB")
    assert not predicted["assumptions"]
    assert predicted["devices"]["cuda:0"]["peak"] == pytest.approx(nb.measure(code)["devices"]["cuda:0"]["peak"], 0.02)


def test_the_notebooks_default_dtype_and_device_reach_the_simulation(nb):
    nb.run("torch.set_default_dtype(torch.float64)\ntorch.set_default_device('cuda')")
    assert nb.measure("x = torch.ones(2**20)", "--on T4")["devices"]["cuda:0"]["peak"] == 8 * 2**20


@pytest.mark.gpus("4GiB")
@pytest.mark.parametrize("use", ["{} @ x", "{}.mT.sin()", "{}", "{}.sin().half()"])
@pytest.mark.parametrize("softmax", ["x.softmax(-1)", "x.permute(0, 3, 1, 2).log_softmax(1)"])
def test_softmax_needs_what_it_does_on_a_gpu(nb, softmax, use):
    nb.run(TENSORS)
    code = f"x = on(8, 128, 128, 128).requires_grad_()\n({use.format(softmax)}).sum().backward()"
    predicted = nb.measure(code, "--on 4GiB")["devices"]["cuda:0"]["peak"]
    assert predicted == pytest.approx(nb.measure(code)["devices"]["cuda:0"]["peak"], 0.02)


WITH_SCRATCH = """
on(4000, 12000).sum(0)
on(3000, 3000).sum(0, keepdim=True)
on(40, 500, 1001).sum((0, 1))
on(100000, 50).mean(0)
on(640000, 48).sum(0)
on(900, 3000).sum(0)
h.to("cuda", non_blocking=True)
h.to("cuda", torch.half)
h.byte().to("cuda", torch.float, non_blocking=True)
h[:, ::2].cuda()
h[None].to("cuda", memory_format=torch.channels_last)
h.cuda().to(torch.half, non_blocking=True)
h.cuda().mT.cpu()
h.cuda()[:, ::2].cpu()
h.cuda().to("cpu", torch.half)
h.cuda().to("cpu", torch.half, non_blocking=True)
h.cuda().mT.copy_(h)
h.cuda().copy_(h.half(), True)
"""


@pytest.mark.gpus("4GiB")
def test_sums_and_copies_need_what_they_do_on_a_gpu(nb):
    nb.run(f"{TENSORS}h = torch.ones(8, 1024, 1024)")
    for line in WITH_SCRATCH.strip().split("\n"):
        nb.run("torch.cuda.empty_cache()")
        predicted, real = (nb.measure(f"{line};", flags)["devices"]["cuda:0"]["peak"] for flags in ("--on 4GiB", ""))
        assert predicted == pytest.approx(real, rel=0.002), line
