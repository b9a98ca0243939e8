"""Run the probes within a time limit, and write their results as one table."""

import argparse
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.workloads import WORKLOADS
from tests import machine

SECONDS = 470
TOLERANCE = 0.02
VALUE_TESTS = ["tests/chunked", "tests/control", "tests/capture/test_cuda_meter.py"]
SINGLE_PROBES = ["whole_gpu", "out_of_memory", "cudnn_benchmark", "cuda_graph", "asynchronous_allocator", "profiler"]
ENVIRONMENTS = {"asynchronous_allocator": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}}
VERDICTS = {True: "ok", False: "FAILED", None: ""}
_deadline = time.monotonic() + SECONDS


class NoAnswerError(Exception):
    pass


def python(*arguments, environment=None):
    try:
        return subprocess.run(
            [sys.executable, *arguments],
            capture_output=True,
            text=True,
            cwd=machine.ROOT,
            timeout=max(0.01, _deadline - time.monotonic()),
            env=os.environ | {"HF_HUB_OFFLINE": "1"} | (environment or {}),
        )
    except subprocess.TimeoutExpired:
        raise NoAnswerError("no time was left") from None


def probe(name, *arguments, before=()):
    done = python(*before, "-m", "benchmarks.gpu_check.probes", name, *arguments, environment=ENVIRONMENTS.get(name))
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        raise NoAnswerError(done.stderr.strip().rpartition("\n")[2][:100] or f"status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


def rows_of(title, function, *arguments):
    """A check that gives no answer has failed."""
    try:
        return function(*arguments)
    except NoAnswerError as error:
        return [(title, str(error), "an answer", False)]


def value_tests(paths):
    done = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpus and not slow", *paths)
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
    counts = re.findall(r"\d+ (?:passed|failed|skipped|errors?)", done.stdout.strip().rpartition("\n")[2])
    return [("Tests of values and peaks", ", ".join(counts) or "did not run", "none fails", done.returncode == 0)]


def comparison(title, real, estimate):
    """The worst GPU's error. What the real allocator holds beyond an estimate includes cuDNN's workspaces."""
    found = estimate.result()
    if found["error"] or found["peaks"].keys() != real.keys():
        return [(title, found["error"] or "no figure", "a figure", False)]
    worst = max(real, key=lambda gpu: abs(found["peaks"][gpu] / real[gpu] - 1))
    difference = found["peaks"][worst] - real[worst]
    error = difference / real[worst]
    return [(title, f"{error:+.2%} ({difference / 2**20:+.0f} MiB)", "within 2%", abs(error) <= TOLERANCE)]


def workload_rows(name, estimates):
    real = probe("run", name)
    if real["error"]:
        return [(name, real["error"], "no error", False)]
    peak = f"{max(real['peaks'].values()) / 2**20:,.0f} MiB"
    rows = [(f"{name}: peak", peak, "equals PyTorch's counter", real["peaks"] == real["counters"])]
    for kind, estimate in estimates.items():
        rows += rows_of(f"{name}: {kind}", comparison, f"{name}: {kind}", real["peaks"], estimate)
    return rows


def missing_library(workload):
    names = re.findall(r"^(?:from|import) (\w+)", WORKLOADS[workload], re.MULTILINE)
    return next((name for name in names if importlib.util.find_spec(name) is None), None)


def all_rows(gpu, is_short):
    """One process at a time uses the GPU. The estimates need none, and are made beside it."""
    wanted = ["TransformerEncoder"] if is_short else list(WORKLOADS)
    names = [name for name in wanted if not missing_library(name)]
    rows = [(name, f"not run: needs {missing_library(name)}", "", None) for name in wanted if name not in names]
    stand_ins = [str(machine.STUBGPU), "--cards", ",".join(map(str, gpu["sizes"])), sys.executable]
    if reason := machine.why_no_stand_ins():
        rows.append(("Stand-in GPUs", f"not run: {reason}", "", None))
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 2) // 2)) as pool:
        estimates = {
            name: {"prediction": pool.submit(probe, "predict", name, gpu["on"])}
            | ({} if reason else {"stand-in GPU": pool.submit(probe, "run", name, before=stand_ins)})
            for name in names
        }
        rows += rows_of("Tests", value_tests, VALUE_TESTS[:1] if is_short else VALUE_TESTS)
        for name in SINGLE_PROBES:
            rows += rows_of(name, probe, name)
        for name in names:
            rows += rows_of(name, workload_rows, name, estimates[name])
    return rows + rows_of("Overhead", probe, "cost", "1" if is_short else "7")


def table(gpu, rows):
    stand_in = " (stand-in: nothing ran on a real GPU)" if machine.on_stand_ins() else ""
    seconds = SECONDS - (_deadline - time.monotonic())
    lines = [
        f"## {len(gpu['sizes'])} x {gpu['name']}{stand_in}",
        f"\nPyTorch {gpu['torch']}, Python {platform.python_version()}, {platform.system()}, {seconds:.0f} s.\n",
        "| check | found | expected | |",
        "| --- | --- | --- | --- |",
    ]
    for *cells, verdict in rows:
        texts = (" ".join(str(each).replace("|", "/").split()) for each in (*cells, VERDICTS[verdict]))
        lines.append(f"| {' | '.join(texts)} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description="Check gpumagic against this machine's GPU.")
    parser.add_argument("--short", action="store_true", help="one workload, and fewer tests")
    parser.add_argument("--output", type=Path, help="also write the table to this file")
    options = parser.parse_args()
    if missing := [name for name in ("torch", "IPython", "pytest", "hypothesis") if not importlib.util.find_spec(name)]:
        parser.error(f"this Python lacks {', '.join(missing)}. Run `pip install -e '.[test]'` first.")
    try:
        gpu = probe("identity")
    except NoAnswerError as error:
        parser.error(f"PyTorch cannot use a GPU here ({error}). Check the driver, and that this is a CUDA build.")
    rows = all_rows(gpu, options.short)
    text = table(gpu, rows)
    print(text)
    if options.output:
        options.output.write_text(text, encoding="utf-8")
    return int(any(row[-1] is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())
