"""What real GPUs and their drivers do, as far as the stand-ins can show it."""

import ctypes
import json
import os
import subprocess
import sys

import pytest
import torch

from gpumagic.capture.gpu.oom_errors import refusal_in
from gpumagic.internals import accelerator
from gpumagic.record.gaps import CLOCKS_DIFFER
from tests.notebook import MiB, findings, problems, rise

CONV = "model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3)).cuda()"
TRAIN = "for _ in range(3):\n    model(torch.ones(32, 3, 64, 64, device='cuda')).sum().backward()"


@pytest.mark.gpus("8GiB")
def test_the_workspace_of_cudnn_benchmark_is_blamed_on_no_layer(nb):
    nb.run(f"{CONV}\ntorch.backends.cudnn.benchmark = True")
    first, second = nb.measure(TRAIN), nb.measure(TRAIN)
    assert [each["code"] for each in first["findings"]] == ["cudnn-benchmark"] and not findings(
        second, "cudnn-benchmark"
    )
    without = float(first["findings"][0]["message"].split()[-2]) * MiB
    assert without == pytest.approx(second["devices"]["cuda:0"]["peak"], rel=0.05)


@pytest.mark.gpus("1GiB")
def test_a_cuda_graphs_pool_is_not_fragmentation(nb):
    nb.run("graph = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(graph):\n    torch.ones(2**27, device='cuda')")
    report = nb.measure("x = torch.ones(2**26, device='cuda')", raises="OutOfMemoryError")
    assert [code for code, _ in problems(report)] == ["out-of-memory", "private-pools"]
    assert findings(report, "private-pools")[0]["bytes"] >= 512 * MiB and "graphs" in report["findings"][0]["fix"]


@pytest.mark.slow
@pytest.mark.gpus("1GiB")
def test_the_asynchronous_allocator_keeps_its_figures_holders_and_error(tmp_path):
    code = """if True:
    import json, torch, gpumagic
    kept = torch.ones(2**24, device="cuda")
    try:
        with gpumagic.measure() as report:
            torch.ones(2**25, device="cuda")
            torch.ones(2**28, device="cuda")
    except torch.OutOfMemoryError:
        print(json.dumps([report.to_dict(), gpumagic.holders()[0].path]))
    """
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    report, holder = json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))
    assert (rise(report, "cuda:0"), holder, report["failure"]["device"]) == (128 * MiB, "kept", "cuda:0")
    assert any("cudaMallocAsync" in each for each in report["gaps"])


@pytest.mark.parametrize(
    ("text", "device"),
    [
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "cuda:0"),
        ("CUDA driver error: out of memory", "cuda:0"),
        ("Not enough memory for workspace!", "cuda:0"),
        ("HIP error: out of memory", "cuda:0"),
        ("Triton Error [CUDA]: out of memory", "cuda:0"),
        ("cuFFT error: CUFFT_ALLOC_FAILED", "cuda:0"),
        ("MPS backend out of memory (MPS allocated: 8.1 GB, max allowed: 9.07 GB). Tried to allocate 1.50 GB", "mps:0"),
        ("Invalid buffer size: 20.00 GB", "mps:0"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", None),
        ("out of resource: shared memory, Required: 131072, Hardware limit: 101376", None),
    ],
)
def test_other_wordings_of_out_of_memory(text, device):
    refusal = refusal_in(RuntimeError(text))
    assert (refusal and refusal.device) == device


@pytest.mark.gpus("4GiB", foreign="3GiB")
def test_the_page_cache_of_an_integrated_gpu_is_no_other_process(nb, monkeypatch):
    monkeypatch.setenv("STUBGPU_QUIRKS", "integrated")
    report = nb.measure("x = torch.ones(9, device='cuda')")
    assert not report["findings"] and report["devices"]["cuda:0"]["card"]["is_integrated"]


@pytest.mark.gpus("2GiB,2GiB", foreign="0,1GiB")
def test_a_gpu_without_permission_hides_no_other(nb, monkeypatch):
    monkeypatch.setenv("STUBGPU_QUIRKS", "denied")
    assert (
        nb.measure("x = torch.ones(9, device='cuda:1')")["devices"]["cuda:1"]["card"]["other_processes"] == 1024 * MiB
    )


@pytest.mark.gpus("1GiB")
@pytest.mark.parametrize(("device", "when"), [("cuda:0", "before"), ("cuda:0", "during"), ("cpu", "during")])
def test_a_jump_of_the_wall_clock_is_told_and_lines_survive_it(nb, device, when):
    nb.ns["jump"] = ctypes.c_long.in_dll(ctypes.CDLL(None), "stubgpu_wall_clock_jump")
    nb.run(f"import time\ntorch.ones(1, device='cuda')\njump.value = {60 * (when == 'before')}")
    line = f"time.sleep(0.1); x = torch.ones(2**20, device='{device}'); time.sleep(0.1)"
    cell = f"jump.value = 60\ntime.sleep(0.1)\n{line}\npass"
    report = nb.measure(cell, gaps=True)
    assert report["devices"][device]["peak_line"] == 4 and CLOCKS_DIFFER in report["gaps"]


@pytest.mark.gpus("1GiB")
def test_a_spill_into_host_memory_is_explained(nb, monkeypatch):
    monkeypatch.setenv("STUBGPU_QUIRKS", "spills")
    assert [code for code, _ in problems(nb.measure("x = torch.empty(2**29, device='cuda')"))] == ["spilled"]
    assert repr(nb.ns["measured"]).startswith("Peak 2.0 GiB on cuda:0, which has only 1.0 GiB")


def test_mps_without_a_peak_counter_is_read_at_each_line(nb, monkeypatch):
    """No Mac has run this. The counters here are made up."""
    level = nb.ns["level"] = [MiB]
    monkeypatch.setattr(accelerator, "kind", lambda: "mps")
    monkeypatch.setattr(accelerator, "reset_peak", lambda index: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for name in ("current_allocated_memory", "driver_allocated_memory"):
        monkeypatch.setattr(torch.mps, name, lambda: level[0])
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 64 * MiB)
    nb.measure("level[0] *= 2\nlevel[0] *= 4\nlevel[0] //= 8")
    assert repr(nb.ns["measured"]).startswith("Peak ≥ 8.0 MiB of 64.0 MiB on mps:0, at line 3")
