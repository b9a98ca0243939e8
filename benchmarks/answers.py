"""How long `%gpufix` and `%%gpufit` take, over the time that importing their libraries takes.

python -m benchmarks.answers [WORD]
"""

import subprocess
import sys
import time
from statistics import median

from benchmarks.harness import Shell, row
from benchmarks.workloads import CLASSIFY, LLAMA_1B, TOWERS, training, vision
from gpumagic.magics import gpufit

ON = "--on 11GiB --context 300MiB"
RUNS = 3


def importing(code):
    """In a new interpreter, as a simulation has to."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"{code}\nimport os; os._exit(0)"], check=True)
    return time.perf_counter() - started


def report(name, seconds, floors, target):
    ratios = [taken / median(floors) for taken in seconds]
    row(f"{name} ({median(seconds):.1f} s)", f"{median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})", target)


def fixing(shell, name, cell, flags, imports, target, runs=RUNS):
    floors, seconds = [], []
    for _ in range(runs):
        shell.run(f"%%gpumem -q {flags}\n{cell.strip()}")
        floors.append(importing(imports))
        seconds.append(shell.run("%gpufix -q -v fix"))
        assert shell.ns["fix"].fits
        for change in shell.ns["fix"].changes:
            assert change.proof in ("same", "rounding") and change.kind != "offload"
    report(f"%gpufix on {name}", seconds, floors, target)


def fitting(shell):
    times, show = [], gpufit._show_as_they_come
    gpufit._show_as_they_come = lambda *args: show(
        *args[:2], (times.append(time.perf_counter()) or each for each in args[2])
    )
    floors, to_the_batch, to_the_table = [], [], []
    for _ in range(RUNS):
        times.clear()
        floors.append(importing("import torch, torchvision"))
        started = time.perf_counter()
        shell.run(f"%%gpufit batch_size -q {ON}\n{training(vision('resnet50', 32), CLASSIFY).strip()}")
        to_the_table.append(time.perf_counter() - started)
        to_the_batch.append(times[0] - started)
    report("%%gpufit on ResNet-50, the largest batch", to_the_batch, floors, "2.5")
    report("%%gpufit on ResNet-50, the whole table", to_the_table, floors, "4")


if __name__ == "__main__":
    word, shell = "".join(sys.argv[1:]), Shell()
    if word in "fix":
        fixing(shell, "ResNet-50", training(vision("resnet50", 256), CLASSIFY), ON, "import torch, torchvision", "2.5")
    if word in "fit":
        fitting(shell)
    if word in "llama":
        fixing(shell, "a 1.2B Llama", LLAMA_1B, "--on T4", "from transformers import LlamaForCausalLM", "5")
    if word in "towers":
        fixing(shell, "two towers", TOWERS, "--on T4", "import torchvision, transformers", "", runs=1)
