"""Run the cases on a GPU, real or stand-in, or in the simulation, and append each one's result to a file.

Usage: python -m benchmarks.operators.worker gpu|kernels|simulation lines|all FILE GROWTH
"""

import gc
import json
import signal
import sys
import warnings
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.operators import cases
from gpumagic.dryrun.compute import kernel_table


class Kernels(TorchDispatchMode):
    """Notes what each kernel holds beside its arguments and its results."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        results = operator(*args, **(kwargs or {}))
        extra = torch.cuda.max_memory_allocated() - max(before, torch.cuda.memory_allocated())
        inputs, outputs = ([t for t in tree_leaves(each) if torch.is_tensor(t)] for each in ((args, kwargs), results))
        if not operator.is_view:
            form = kernel_table.form_of(operator, args, kwargs or {}, inputs)
            self.seen.append([operator.name(), form, kernel_table.sizes_of(inputs, outputs), extra])
        return results


def measure(kind, make):
    gc.collect()
    torch.cuda.empty_cache()
    before, call = torch.cuda.memory_allocated(), make()
    if kind == "kernels":
        with Kernels() as kernels:
            cases.run(call)
        return kernels.seen
    torch.cuda.reset_peak_memory_stats()
    cases.run(call)
    return torch.cuda.max_memory_allocated() - before


def simulate():
    from gpumagic.dryrun import machine
    from gpumagic.dryrun.gpu_models import parse_gpus
    from gpumagic.dryrun.job import SimulationSetup
    from gpumagic.libraries import known

    __import__("torch._dynamo")  # As the child does.
    machine.install(SimulationSetup(parse_gpus("16GiB"), (), b"", {}, known.for_simulations()))


def main():
    kind, which, file = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    cases.ELEMENTS *= int(sys.argv[4])
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    found = cases.lines() | (cases.pytorch_samples() if which == "all" else {})
    done = {json.loads(line)[0] for line in file.read_text().splitlines()}
    simulate() if kind == "simulation" else None
    layer = torch.nn.Linear(64, 64).cuda()
    layer(torch.ones(8, 64, device="cuda", requires_grad=True) @ layer.weight).sum().backward()  # cuBLAS's workspaces.
    gc.collect()
    gc.freeze()
    with file.open("a", buffering=1) as results:
        for name in (each for each in found if each not in done and cases.is_comparable(each)):
            print(json.dumps([name, "crashed"]), file=results)  # Unless a later line says otherwise.
            signal.alarm(30)
            try:
                result = measure(kind, found[name])
            except Exception as error:
                result = f"{type(error).__name__}: {error}"[:200]
            print(json.dumps([name, result]), file=results)


if __name__ == "__main__":
    main()
