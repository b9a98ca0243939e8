"""Predictions against the real allocator, and how long they take.

tests/stubgpu/stubgpu --cards 11GiB,11GiB PYTHON -m benchmarks.prediction [WORD]
With SIMULATE_WITH set to the CPU build's Python, the predictions are made by that.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import psutil

from benchmarks.harness import Shell, row
from benchmarks.workloads import CLASSIFY, LLAMA_7B, PUBLISHED_MIB, WORKLOADS, training, vision

ON = "--on 2x11GiB --context 300MiB"


def peaks(report):
    return {name: device.peak for name, device in report.devices.items() if name != "cpu"}


@contextmanager
def largest_child():
    """Yields a list whose maximum is the largest resident size that any child process reached."""
    sizes, done = [0], threading.Event()

    def watch():
        while not done.wait(0.1):
            with suppress(psutil.Error):
                sizes.extend(child.memory_info().rss for child in psutil.Process().children(recursive=True))

    threading.Thread(target=watch).start()
    try:
        yield sizes
    finally:
        done.set()


def predict(cell, flags=ON, magic="%%gpumem"):
    """In an interpreter of its own, if it is to be another one."""
    if other := os.environ.get("SIMULATE_WITH"):
        plain = {name: value for name, value in os.environ.items() if name not in ("SIMULATE_WITH", "LD_PRELOAD")}
        command = [other, "-m", "benchmarks.prediction", "--one", cell, flags, magic]
        found = json.loads(subprocess.check_output(command, env=plain))
        if found[0]:  # Otherwise that build lacks a library.
            return found
    shell = Shell()
    with largest_child() as sizes:
        seconds = shell.run(f"{magic} -q -v predicted {flags}\n{cell.strip()}")
    report = shell.ns["predicted"]
    cost = f"{seconds:.1f} s, {max(sizes) / 1e6:.0f} MB"
    return (peaks(report), cost, report.to_dict()["gaps"]) if magic == "%%gpumem" else (report.largest, cost, [])


def really(cell):
    """The peaks in a fork, so that each workload has empty GPUs. None if it runs out of memory."""
    reader, writer = os.pipe()
    if os.fork() == 0:
        shell = Shell()
        shell.run(f"%%gpumem -q -v real\n{cell.strip()}", may_fail=True)
        os.write(writer, json.dumps(None if shell.ns["real"].to_dict()["error"] else peaks(shell.ns["real"])).encode())
        os._exit(0)
    os.wait()
    return json.loads(os.read(reader, 4096))


def accuracy(word):
    for name, cell in WORKLOADS.items():
        if word in name:
            (predicted, cost, gaps), real = predict(cell), really(cell)
            errors = [predicted[gpu] / real[gpu] - 1 for gpu in real] if predicted else []
            row(
                f"{name} ({cost})",
                f"{max(errors, key=abs):+.2%}" if errors else "none",
                " ".join(gaps) or "within 2%",
            )


def extremes():
    for name, (cell, published) in PUBLISHED_MIB.items():
        found = predict(cell, "--on A100")[0]["cuda:0"] / 2**20
        row(f"ResNet-50, batch 256, {name}, against a real GPU", f"{found / published - 1:+.2%}", "within 1%")
    found, cost, gaps = predict(LLAMA_7B, "--on H100")
    row(
        f"Llama 7B, three steps (peak {found.get('cuda:0', 0) / 2**30:.1f} GiB)",
        cost,
        " ".join(gaps) or "under 20 s and 500 MB",
    )


def fitting():
    cell = training(vision("resnet50", 32), CLASSIFY)
    largest, cost, _ = predict(cell, "--on 11GiB --context 300MiB", "%%gpufit batch_size")
    row(f"%%gpufit on ResNet-50 (largest {largest})", cost, "under 60 s and 500 MB")
    for batch, expected in ((largest, "runs"), (-(-largest * 11 // 10), "runs out")):
        ran = really(training(vision("resnet50", batch), CLASSIFY))
        row(f"  a batch of {batch} on a stand-in GPU", "runs" if ran else "runs out", expected)


def fixing():
    """A batch that is twice too large: it fails with no magic, is corrected, and the corrected cell is run."""
    shell = Shell()
    shell.run(training(vision("resnet50", 256), CLASSIFY).strip(), may_fail=True)
    seconds = shell.run("%gpufix -q -v fixed")
    fixed = shell.ns["fixed"]
    row(f"%gpufix on ResNet-50 ({len(fixed.changes)} changes, fits: {fixed.fits})", f"{seconds:.1f} s", "under 30 s")
    shell.run(f"%%gpumem -q -v real\n{fixed.cell}")
    row(
        "  its predicted peak, against the run",
        f"{fixed.peak / peaks(shell.ns['real'])['cuda:0'] - 1:+.2%}",
        "within 2%",
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(predict(*sys.argv[2:])))
    else:
        word = "".join(sys.argv[1:])
        accuracy(word)
        extremes() if word in ("", "extremes") else None
        fitting() if word in ("", "fit") else None
        fixing() if word in ("", "fix") else None  # Last: it uses the GPUs, which forks could not after it.
