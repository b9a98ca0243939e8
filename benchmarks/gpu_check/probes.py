"""What the check finds out. Each probe runs in a process of its own, and returns plain data.

python -m benchmarks.gpu_check.probes NAME [ARGUMENT ...]
"""

import contextlib
import ctypes
import json
import os
import sys
import time

import torch

from benchmarks import overhead
from benchmarks.harness import Shell
from benchmarks.workloads import WORKLOADS
from gpumagic.dryrun.gpu_models import parse_gpus

MiB = 2**20
CONVOLUTIONS = """
model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3)).cuda()
def train():
    for _ in range(3):
        model(torch.ones(32, 3, 64, 64, device="cuda")).sum().backward()
"""


def measure(shell, cell, flags=""):
    shell.run(f"%%gpumem -q -v report {flags}\n{cell.strip()}", may_fail=True)
    return shell.ns["report"].to_dict()


def codes(report):
    return [each["code"] for each in report["findings"]]


def peaks(report):
    return {name: device["peak"] for name, device in report["devices"].items() if name != "cpu"}


def identity():
    """`on` is what `--on` should be given to predict this machine."""
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    if not gpus:
        sys.exit("it finds none")
    on = ",".join(each.name for each in gpus)
    try:
        parse_gpus(on)
    except ValueError:
        on = ",".join(f"{each.total_memory}B" for each in gpus)
    sizes = [each.total_memory for each in gpus]
    return {"name": gpus[0].name, "sizes": sizes, "on": on, "torch": torch.__version__}


def run(workload):
    report = measure(Shell(), WORKLOADS[workload])
    counters = {name: torch.cuda.max_memory_allocated(name) for name in peaks(report)}
    return {"peaks": peaks(report), "counters": counters, "error": report["error"]}


def predict(workload, on):
    report = measure(Shell(), WORKLOADS[workload], f'--on "{on}" --time-limit 120')
    return {"peaks": peaks(report), "error": report["error"]}


def whole_gpu():
    gpu = measure(Shell(), "x = torch.ones(2**26, device='cuda')")["devices"]["cuda:0"]["card"]
    free, _ = torch.cuda.mem_get_info()
    if gpu["unknown_because"]:
        return [("NVML's figures", f"unknown: {gpu['unknown_because']}", "stated as unknown", None)]
    parts = gpu["tensors"] + gpu["cache"] + gpu["context"]
    return [
        (
            "NVML's free memory, less CUDA's",
            f"{(gpu['free'] - free) / MiB:+.0f} MiB",
            "within 64 MiB",
            abs(gpu["free"] - free) <= 64 * MiB,
        ),
        (
            "Tensors, cache and context, less NVML's figure",
            f"{parts - gpu['this_process']:+} B",
            "0 B",
            parts == gpu["this_process"] and gpu["tensors"] == 256 * MiB,
        ),
        (
            "The CUDA context",
            f"{gpu['context'] / MiB:.0f} MiB",
            "50 to 2,000 MiB",
            50 <= gpu["context"] / MiB <= 2000,
        ),
    ]


def out_of_memory():
    report = measure(Shell(), "x = torch.ones(9, device='cuda')\ntorch.empty(2**40, device='cuda')")
    return [
        (
            "A request for 4 TiB is explained",
            ", ".join(codes(report)),
            "out-of-memory",
            codes(report)[:1] == ["out-of-memory"] and report["failure"]["requested"] == 2**42,
        )
    ]


def cudnn_benchmark():
    shell = Shell(CONVOLUTIONS + "torch.backends.cudnn.benchmark = True")
    first, second = measure(shell, "train()"), measure(shell, "train()")
    ratio = peaks(first)["cuda:0"] / peaks(second)["cuda:0"]
    is_named = "cudnn-benchmark" in codes(first)
    found = f"{ratio:.1f} times the peak, {'named' if is_named else 'not named'}"
    is_right = (is_named if ratio > 2 else ratio > 1.05 or not is_named) and "cudnn-benchmark" not in codes(second)
    return [("The first run with cudnn.benchmark", found, "named if it doubles the peak", is_right)]


def cuda_graph():
    """Capturing fails if anything touches the GPU meanwhile, so the capture itself is measured."""
    cell = """
x, graph = torch.ones(2**24, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = (x + 1) * 2
graph.replay()
"""
    report = measure(Shell(), cell)
    peak = peaks(report)["cuda:0"]
    is_right = (
        not report["error"] and peak == torch.cuda.max_memory_allocated() and "fragmentation" not in codes(report)
    )
    return [
        (
            "A CUDA graph is captured and replayed",
            report["error"] or f"peak {peak / MiB:.0f} MiB",
            "no error, exact",
            is_right,
        )
    ]


def asynchronous_allocator():
    shell = Shell("kept = torch.ones(2**24, device='cuda')")
    device = measure(shell, "x = torch.ones(2**25, device='cuda')")["devices"]["cuda:0"]
    rise = device["peak"] - device["start"]
    is_right = rise == 128 * MiB and torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    return [("The rise with the asynchronous allocator", f"{rise / MiB:.0f} MiB", "128 MiB", is_right)]


def profiler():
    shell = Shell("x = torch.ones(2**20, device='cuda')")
    measure(shell, "y = x + x")
    profile = "with torch.profiler.profile() as profile:\n    x + x\n    torch.cuda.synchronize()"
    if "STUBGPU_CARDS" in os.environ:  # They run no kernels, and only count the requests to trace them.
        requests = ctypes.c_int.in_dll(ctypes.CDLL(None), "stubgpu_cupti_requests")
        before = requests.value
        shell.run(profile)
        count, what = requests.value - before, "requests to CUPTI"
    else:
        shell.run(profile)
        count, what = sum(each.device_type.name == "CUDA" for each in shell.ns["profile"].events()), "GPU events"
    return [("torch.profiler after a measurement", f"{count} {what}", "at least 1", count > 0)]


def cost(repeats):
    """By the wall clock, since a real GPU works while the CPU waits."""
    shell = Shell("DEVICE = 'cuda'")
    case, cell = overhead.CASES[0], "train(1000); torch.cuda.synchronize()"
    shell.run(f"{case.setup}\n{cell}")
    shell.run(f"%%gpumem\n{cell}")
    cell = f"{case.cell}; torch.cuda.synchronize()"
    (ratio,) = shell.ratios(cell, [f"%%gpumem\n{cell}"], int(repeats), time.perf_counter)
    return [(f"Overhead: {case.name}", str(ratio), f"aim: {case.target_on_gpu:.2f}", None)]


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        answer = globals()[sys.argv[1]](*sys.argv[2:])
    print("\n" + json.dumps(answer), flush=True)
