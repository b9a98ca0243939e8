"""Two gloo ranks, each a fork with a shell of its own."""

import datetime
import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist

from tests.notebook import FOUR_PARTS, MiB

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="this PyTorch has no torch.distributed")
WIDE = "net = nn.Sequential(*[nn.Linear(512, 512, bias=False) for _ in range(4)])\n"
DDP = "model = nn.parallel.DistributedDataParallel(net)\n"
TRAIN = (
    "for _ in range(3):\n    optimizer.zero_grad()\n    model(torch.ones(64 * (1 + 7 * RANK), "
    "512)).sum().backward()\n    optimizer.step()"
)


def on_two_ranks(nb, check, seconds=30):
    def join(rank):
        torch.set_num_threads(1)
        timeout = datetime.timedelta(seconds=seconds)
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", timeout, 2, rank)
        nb.ns["RANK"] = rank
        check(rank)

    other = multiprocessing.get_context("fork").Process(target=join, args=(1,))
    other.start()
    try:
        join(0)
        other.join(seconds)
        assert other.exitcode == 0
    finally:
        other.kill()


def test_gather_returns_every_rank_and_buckets_count_as_gradients(nb):
    def check(rank):
        nb.run(f"{WIDE}{DDP}optimizer = torch.optim.SGD(model.parameters())\nkept = []")
        for _ in range(2):  # Before and after the reducer rebuilds its buckets.
            report = nb.measure(TRAIN + "\n    kept.append(model.module(torch.ones(64, 512)))")
            # The weights' own gradients come to 4 MiB at most.
            assert report["devices"]["cpu"]["fullest_seen"]["parts"]["gradients"] >= 5 * MiB
            assert ("model.reducer", 4 * MiB) in [(each["path"], each["bytes"]) for each in report["holders"]]
        ranks = nb.value("gpumagic.gather(measured)")
        assert ranks[rank].to_dict() == report
        assert repr(ranks).startswith("Rank 1 of 2 is the fullest")
        assert repr(ranks).count("graph-retained") == 1
        assert "Ranks 0 and 1" in ranks._repr_html_()

    on_two_ranks(nb, check)


def test_under_fsdp2_each_rank_counts_its_own_shard(nb):
    def check(rank):
        nb.run(f"""{WIDE}from torch.distributed.fsdp import fully_shard
mesh = torch.distributed.init_device_mesh("cpu", (2,))
for part in (*net, net):
    model = fully_shard(part, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters())""")
        report = nb.measure(TRAIN)
        held = {each["path"]: each["bytes"] for each in report["holders"]}
        assert held.get("model", held.get("net")) == 2 * MiB
        assert report["devices"]["cpu"]["fullest_seen"]["parts"]["optimizer"] // MiB == 4
        assert "out from under" in nb.refusal("%offload model[0] --to cpu")

    on_two_ranks(nb, check)


def test_a_schedule_never_thaws_what_ddp_would_not_average(nb, capsys):
    def check(rank):
        nb.run(f"{WIDE}%freeze -q net[0] --for 1\n{DDP}optimizer = torch.optim.SGD(net[1:].parameters())\n{TRAIN}")
        assert not nb.value("net[0].weight.requires_grad")

    on_two_ranks(nb, check)
    assert "will NOT train" in capsys.readouterr().err


def test_freezing_under_ddp_warns_and_an_unfreeze_that_would_diverge_is_refused(nb):
    def check(rank):
        nb.run(f"{FOUR_PARTS}net = Net(8)\n%freeze -q net.a\n{DDP}")
        for path in ("model.a", "net.a"):
            assert "silently diverge" in nb.refusal(f"%unfreeze {path}")
        assert not nb.ns["net"].a[0].weight.requires_grad
        nb.run("%freeze -q -v change model.b\n%unfreeze -q model.b")
        assert "find_unused_parameters=True" in nb.ns["change"].warnings[0]
        nb.run("del model\nmodel = nn.parallel.DistributedDataParallel(Net(8), find_unused_parameters=True)")
        nb.run("optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n%freeze -q -v change model.a --alternate 1")
        nb.run("for _ in range(4):\n    model(torch.randn(4, 16) + RANK).sum().backward()\n    optimizer.step()")
        weights = [None, None]
        dist.all_gather_object(weights, nb.ns["model"].module.a[0].weight.tolist())
        assert weights[0] == weights[1] and not nb.ns["change"].warnings

    on_two_ranks(nb, check)


def test_a_rank_that_fails_does_not_leave_the_others_waiting(nb):
    def check(rank):
        nb.measure("pass")
        with pytest.raises(ValueError, match="Rank 1 passed no finished report"):
            nb.value("gpumagic.gather(None if RANK else measured)")
        if rank == 0:
            with pytest.raises(RuntimeError, match="Another rank failed"):
                nb.value("gpumagic.gather(measured)")

    on_two_ranks(nb, check, seconds=10)


def test_without_a_group_gather_says_so(nb):
    nb.measure("pass")
    with pytest.raises(RuntimeError, match="no process group"):
        nb.value("gpumagic.gather(measured)")


@pytest.mark.slow
def test_the_magics_work_under_px(nb):
    ipyparallel = pytest.importorskip("ipyparallel")
    with ipyparallel.Cluster(n=2, log_level=40) as client:
        client[:].activate()
        nb.run(
            "%%px --block\n%load_ext gpumagic\nimport torch\nmodel = torch.nn.Sequential(torch.nn.Linear(2, 2), "
            "torch.nn.Linear(2, 2))"
        )
        nb.run("%%px --block\n%freeze model[0]\n%gpuwatch")
        shown = " ".join(each["text/plain"] for each in nb.shown)
        assert shown.count("6 of 12 parameters train") == shown.count("this process") == 2
        nb.run("%%px --block\n%%gpumem -v report\nx = torch.ones(1024)")
        nb.run("""
        %%px --block
        cpu = report.devices["cpu"]
        seen = cpu.peak - cpu.start, cpu.peak_line, model[0].bias.requires_grad
        """)
        assert client[:].pull("seen", block=True) == [(4096, 2, False)] * 2
