"""Compare the predicted peak of single operators with the allocator's on stand-in GPUs.

python -m benchmarks.operators            compare
python -m benchmarks.operators --growth 3 compare at another size than the table was made from
python -m benchmarks.operators --write    first generate gpumagic/dryrun/compute/kernel_table.json from the same cases
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
TABLE = ROOT / "gpumagic/dryrun/compute/kernel_table.json"
TOLERANCE, SMALLEST, LEAST_RATIO, MOST_RATIO = 0.05, 1 << 20, 0.03, 17


def results(kind, which, growth=1):
    """A case that crashes the worker is left out, and a new worker goes on."""
    gpus = [] if kind == "simulation" else [sys.executable, ROOT / "tests/stubgpu/stubgpu", "--cards", "16GiB"]
    with tempfile.NamedTemporaryFile("r") as file:
        command = [*gpus, sys.executable, "-m", "benchmarks.operators.worker", kind, which, file.name, str(growth)]
        size = -1
        while (run := subprocess.run(command, cwd=ROOT, capture_output=True, text=True)).returncode:
            if size == (size := Path(file.name).stat().st_size):
                raise RuntimeError(run.stderr)
        return dict(map(json.loads, file))


def errors(real, predicted):
    """By case. None where there is no prediction."""
    ran = {name: peak for name, peak in real.items() if type(peak) is int and peak >= SMALLEST and name in predicted}
    return {name: predicted[name] / peak - 1 if type(predicted[name]) is int else None for name, peak in ran.items()}


def is_close(error):
    return error is not None and abs(error) <= TOLERANCE


def fitted(samples):
    """The size that the temporaries are most nearly a multiple of, and that multiple. Whole multiples are likelier."""
    options = []
    for basis in range(len(samples[0][0])):
        ratio = statistics.median_high([extra / sizes[basis] for sizes, extra in samples if sizes[basis]] or [0])
        error = statistics.mean(min(1, abs(ratio * sizes[basis] - extra) / sizes[-1]) for sizes, extra in samples)
        oddness = abs(ratio - round(ratio)) / max(ratio, 1e-9) + math.log(max(ratio, 1)) / 10
        options.append((round(error + 0.02 * oddness, 3), basis, round(ratio, 2)))
    error, basis, ratio = min((each for each in options if each[2] <= MOST_RATIO), default=(1, 0, 0))
    is_much = any(extra >= LEAST_RATIO * sizes[-1] for sizes, extra in samples)
    return [basis, ratio] if is_much and error < 0.5 else [0, 0]


def write_table(kernels, checked=()):
    """What a reduction down columns stages is no multiple of its size, and has a rule in the package."""
    samples = defaultdict(lambda: defaultdict(list))
    for is_line in (False, True):  # A line's shapes are like a real model's, so its samples replace the others.
        own = defaultdict(list)
        for case, rows in kernels.items():
            for name, form, sizes, extra in rows if type(rows) is list and ("#" not in case) == is_line else ():
                is_staged = form.startswith("other c ") and form[8] != "1" and 8 * sizes[-2] < sizes[1]
                own[name, form] += [(sizes, extra * (not is_staged))] if sizes[-1] >= SMALLEST else []
        for (name, form), seen in own.items():
            samples[name][form] = seen or samples[name][form]
    table = {
        name: {form: fitted(seen) for form, seen in sorted(forms.items()) if seen}
        for name, forms in sorted(samples.items())
    }
    table = {name: forms for name, forms in table.items() if any(ratio for _, ratio in forms.values())}
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(forms)}" for name, forms in table.items())
    TABLE.write_text(f'{{"temporaries": {{\n{rows}\n}},\n"checked": {json.dumps(sorted(checked), indent=0)}}}\n')


def checked_kernels(kernels, found):
    """Those for which most cases that use them came out close."""
    marks = defaultdict(list)
    for case in (each for each in found if type(kernels.get(each)) is list):
        for name in {row[0] for row in kernels[case]}:
            marks[name].append(is_close(found[case]))
    return [name for name, close in marks.items() if 2 * sum(close) > len(close)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--growth", type=int, default=1, help="compare at so many times the size")
    write, growth = (options := parser.parse_args()).write, options.growth
    with ThreadPoolExecutor(2) as pool:
        real = pool.submit(results, "gpu", "all", growth)
        kernels = results("kernels", "all") if write else {}
        write_table(kernels) if write else None
        predicted = results("simulation", "all", growth)
        found = errors(real.result(), predicted)
    write_table(kernels, checked_kernels(kernels, found)) if write else None
    by_operator = defaultdict(list)
    for name, error in found.items():
        by_operator["#" in name, name.partition("#")[0]].append(is_close(error))
        if not is_close(error):
            print(f"{name}: {predicted[name] if error is None else f'{error:+.0%}'}")
    for is_sample, title in ((False, "lines"), (True, "of PyTorch's operators and modules, in all their samples")):
        marks = [all(close) for (kind, _), close in by_operator.items() if kind == is_sample]
        print(f"{sum(marks)} of {len(marks)} {title}, are within {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
