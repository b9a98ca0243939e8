"""`gpumagic fix`, `gpumagic fit` and `--ranks`, from the installed wheel, against stand-in GPUs."""

import importlib.util
import json
import re
import subprocess
from pathlib import Path

import pytest

from gpumagic.fixes import diffs
from tests.machine import ROOT, why_no_stand_ins

pytestmark = pytest.mark.slow
STAND_IN = f"env -u CUDA_VISIBLE_DEVICES python {ROOT}/tests/stubgpu/stubgpu"
needs_stand_ins = pytest.mark.skipif(bool(why_no_stand_ins()), reason=str(why_no_stand_ins()))
SMALL = "--on 1GiB --context 300MiB"
NET = """import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Net(nn.Module):
    def __init__(self, saves=False):
        super().__init__()
        self.saves = saves
        parts = ([nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)] for _ in range(6))
        self.blocks = nn.ModuleList(nn.Sequential(*layers) for layers in parts)

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.saves else block(x)
        return x

def validate(model):
    firsts = []
    for _ in range(60):
        firsts.append(torch.randn(4000, 1024, device="cuda")[0])
    return torch.stack(firsts).mean().item()
"""
TRAIN = """#!/usr/bin/env python
import argparse
import torch
from net import Net, validate

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=20000)
    OPTION
    args = parser.parse_args()
    print(args)
    assert args.batch_size % 8 == 0
    model = Net(getattr(args, "grad_checkpointing", False)).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(args.batch_size, 256, device="cuda")).mean().backward()
        optimizer.step()
    ENDING

if __name__ == "__main__":
    main()"""
JOB = """
import os, sys
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

kind, backend = sys.argv[1:]
alone = {"store": FakeStore(), "rank": 0, "world_size": int(os.environ["WORLD_SIZE"])}
dist.init_process_group(backend, **alone if backend == "fake" else {})
torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
model = nn.Sequential(*[nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)) for _ in range(6)])
if kind == "fsdp":
    for part in (*model, model):
        fully_shard(part)
else:
    model = nn.parallel.DistributedDataParallel(model.cuda())
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    loss = model(torch.randn(4096, 512, device="cuda")).square().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    dist.all_reduce(loss.detach())
if dist.get_rank() == 0:
    print(torch.cuda.max_memory_allocated())
dist.destroy_process_group()
"""


def project(option="", ending="", newline="\n"):
    Path("net.py").write_text(NET, newline=newline)
    Path("train.py").write_text(TRAIN.replace("OPTION", option).replace("ENDING", ending), newline=newline)


def on_a_small_gpu(run, arguments=""):
    return run(f"{STAND_IN} --cards 1GiB python train.py {arguments}").returncode


@needs_stand_ins
def test_the_diff_mends_two_files_with_crlf_and_then_the_script_fits(run):
    project(ending="print(validate(model))", newline="\r\n")
    before = Path("train.py").read_bytes()
    done = run(f"gpumagic fix --json {SMALL} train.py")
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["fits"], Path("train.py").read_bytes()) == (0, True, before), done.stderr
    assert {change["proof"] for change in verdict["changes"]} <= {"same", "rounding"} and "Apply the diff" in done.told
    subprocess.run(["git", "apply"], input=verdict["diff"].encode(), check=True)
    texts = [Path(name).read_bytes() for name in ("train.py", "net.py")]
    assert all(text.count(b"\n") == text.count(b"\r\n") for text in texts)
    assert b"gpumagic.recompute" in texts[0] and texts[1].count(b"[0].c") == 1
    assert on_a_small_gpu(run) == 0


@needs_stand_ins
def test_an_option_of_the_script_is_the_better_fix(run):
    project('parser.add_argument("--grad-checkpointing", action="store_true")')
    done = run(f"gpumagic fix {SMALL} train.py")
    assert (done.returncode, done.stdout) == (0, "")
    assert "No file needs to change: add `--grad-checkpointing`" in done.told and "same results" in done.told
    assert on_a_small_gpu(run, "--grad-checkpointing") == 0


@needs_stand_ins
def test_fit_finds_the_largest_multiple_that_the_script_accepts(run):
    project()
    done = run(f"gpumagic fit --json {SMALL} train.py --batch-size {{}}")
    largest = json.loads(done.stdout)["largest"]
    assert done.returncode == 0 and largest % 8 == 0
    assert on_a_small_gpu(run, f"--batch-size {largest}") == 0
    assert on_a_small_gpu(run, f"--batch-size {int(1.08 * largest) // 8 * 8}") == 1


def test_without_a_value_fit_lists_the_gpus_that_are_enough(run):
    project()
    done = run("gpumagic fit --json train.py --batch-size 240000")
    gpus = {gpu["name"]: gpu for gpu in json.loads(done.stdout)["gpus"]}
    assert done.returncode == 0 and gpus["T4"]["fits"] and not gpus["T4"]["remedies"]
    assert gpus["RTX3070"]["fits"] is False and "recompute" in gpus["RTX3070"]["remedies"][0]


@needs_stand_ins
def test_a_run_that_fails_exits_with_1_and_says_what_it_needs(run):
    project()
    for command in (f"gpumagic run {SMALL}", f"{STAND_IN} --cards 1GiB python -m gpumagic run"):
        done = run(f"{command} --limit 512MiB --save run.json train.py")
        assert done.returncode == 1 and re.search(r"It needs 1\.[12] GiB, and the limit is 512 MiB", done.told)
    verdict = json.loads(run("gpumagic show --json run.json").stdout)
    first = verdict["findings"][0]
    assert (verdict["fits"], first["code"], Path(first["file"]).name, first["line"]) == (
        False,
        "out-of-memory",
        "net.py",
        14,
    )
    subprocess.run(["git", "apply", "-p0"], input=done.stderr, text=True, check=True)
    assert on_a_small_gpu(run) == 0


def test_fix_prints_no_diff_unless_it_is_shown_to_help(run):
    done = run(f"gpumagic fix {SMALL} train.py", "import torch\ntorch.ones(2**30, device='cuda')")
    assert (done.returncode, done.stdout) == (1, "")
    project()
    done = run(f"gpumagic fix {SMALL} train.py --no-such-option")
    assert (done.returncode, done.stdout) == (3, "") and "unrecognized arguments: --no-such-option" in done.told


@pytest.mark.parametrize(
    ("kind", "ranks", "launch"),
    [
        ("ddp", 2, "python -m torch.distributed.run --standalone --nproc-per-node 2 train.py ddp gloo"),
        ("fsdp", 64, "python train.py fsdp fake"),
    ],
)
@needs_stand_ins
def test_a_job_of_several_ranks_is_predicted(run, monkeypatch, kind, ranks, launch):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    done = run(f"{STAND_IN} --cards 4GiB,4GiB {launch}", JOB)
    assert done.returncode == 0, done.stderr
    real = int(done.stdout)
    done = run(f"gpumagic run --on 4GiB --ranks {ranks} --save job.json train.py {kind} nccl")
    assert done.returncode == 0 and "NCCL" in done.told
    assert json.loads(Path("job.json").read_text())["devices"]["cuda:0"]["peak"] == pytest.approx(real, 0.05)
    if kind == "ddp":
        done = run(f"gpumagic fix --on 4GiB --within {int(0.7 * real)}B --ranks 2 train.py ddp nccl")
        subprocess.run(["git", "apply"], input=done.stdout, text=True, check=True)
        assert int(run(f"{STAND_IN} --cards 4GiB,4GiB {launch}").stdout.split()[-1]) < 0.7 * real


@pytest.mark.parametrize(
    "content",
    [
        "a = 'é'\nb = 2".encode(),
        "a = 'é'\r\nb = 2\n".encode("utf-8-sig"),
        "# coding: latin-1\na = 'é'\n\x0c\nb = 2\n".encode("latin-1"),
    ],
)
def test_a_diff_keeps_the_bytes_of_a_file(tmp_path, monkeypatch, content):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    (file := tmp_path / "my net.py").write_bytes(content)
    lines = importlib.util.decode_source(content).removesuffix("\n").split("\n")
    folder, diff = diffs.for_git({str(file): [*lines, "c = 3"]})
    subprocess.run(["git", "apply"], input=diff, cwd=folder, check=True)
    assert file.read_bytes().startswith(content) and file.read_bytes().split()[-3:] == [b"c", b"=", b"3"]
    assert importlib.util.decode_source(file.read_bytes()).endswith("b = 2\nc = 3\n")
