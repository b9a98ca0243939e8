"""How many healthy programs `%gpufix` makes fit a smaller GPU, with the same results.

PYTHON -m benchmarks.rescue [WORD ...]
It runs without a GPU, and starts stand-in GPUs itself to run each corrected cell.
"""

import itertools
import json
import multiprocessing
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import rescue_programs, rescue_varied_programs
from benchmarks.harness import Shell, row
from benchmarks.rescue_programs import COMMON
from gpumagic.fixes.patching import Patched
from gpumagic.magics.notebook import Notebook
from gpumagic.planner.setup import cell_of, make_setup
from gpumagic.planner.simulation import simulator
from gpumagic.planner.trials import Trials
from gpumagic.record.report import CellText

PROGRAMS = rescue_varied_programs.PROGRAMS | rescue_programs.PROGRAMS

SHARES = (0.7, 0.5, 0.35)
STAND_IN = Path(__file__).parent.parent / "tests/stubgpu/stubgpu"


def outcome(shell, name, cell):
    shell.run(COMMON + PROGRAMS[name][0])
    shell.run(cell)
    return shell.ns["result"]


def runs_on_a_stand_in(name, cell, size):
    """In a process of its own, whose allocator may reserve no more than `size`."""
    command = [STAND_IN, sys.executable, "-m", "benchmarks.rescue", "--run", json.dumps([name, cell, size])]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def run_within(name, cell, size):
    """The limit comes after the setup, whose weights a remedy may have to move first."""
    shell = Shell(COMMON + PROGRAMS[name][0])
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties(0).total_memory)
    shell.run(cell)


def costs(shell, cells):
    """The peak and the counted seconds of each cell that can be simulated."""
    shell.run("pass")  # A simulation takes the newest cell for the one that asks, and does not count it as run.
    workspace, found = Notebook(shell.ipython), {}
    whole = cell_of(workspace, CellText("<cell>", 1, tuple(cells[0].split("\n"))), None)
    with simulator(setting := make_setup(workspace, [whole], "16GiB", 0), quiet=True) as (running, tell):
        trials = Trials(workspace, setting, running, 300, tell)
        trials.are_long = True
        first = trials.run(trials.versions.original, "")  # The others simulate the same rounds.
        assert first.peak == shell.ns["whole"].devices["cuda:0"].peak, "An earlier plan is still in force."
        for cell in cells:
            if (done := trials.run(Patched(tuple(cell.split("\n"))), "", first)).result.trace:
                found[cell] = done.peak, done.result.work.seconds
    return found


def plain_plans(shell, cell):
    """Recomputing every block, saving on the CPU, and rows in pieces, on each model that has a variable."""
    models = [
        name
        for name, value in shell.ns.items()
        if isinstance(value, torch.nn.Module) and name[0] != "_" and next(value.parameters(), None) is not None
    ]
    paths, blocks = " ".join(models), " ".join(f"{name}.*" for name in models)
    lines = [f"%recompute -q {blocks}", f"%offload -q {paths} --saved"]
    inputs = (each.shape[0] for each in shell.ns["whole"].devices["cuda:0"].inputs if each.shape)
    rows = {-(-batch // pieces) for batch in itertools.islice(inputs, 1) for pieces in (2, 4, 8)}
    lines += [f"%recompute -q {paths} --rows {count}" for count in rows]
    return [f"{line}\n{cell}" for line in lines if models]


def highest_cost_ratio(shell, name, plans):
    """Of the plans, by the size that each had to fit, against the cheapest plain plan that fits there."""
    shell.run(COMMON + PROGRAMS[name][0])
    plain = plain_plans(shell, cell := PROGRAMS[name][1].strip())
    found, ratios = costs(shell, [cell, *plain, *plans.values()]), []
    for size, plan in plans.items():
        small = sorted((found[each][1], each) for each in plain if each in found and found[each][0] <= size)
        cheapest = next((seconds for seconds, each in small if runs_on_a_stand_in(name, each, size)), None)
        ratios += [found[plan][1] / cheapest] if cheapest and plan in found else []
    return max(ratios, default=None)


def rescued(name):
    setup, cell = PROGRAMS[name]
    shell, plans = Shell(), {}
    expected = outcome(shell, name, cell)
    for share in SHARES:
        shell.run(COMMON + setup)
        if share == SHARES[0]:
            shell.run(f"%%gpumem -q -v whole --on 16GiB --context 0\n{cell.strip()}")
        size = int(share * shell.ns["whole"].devices["cuda:0"].peak)
        seconds = shell.run(f"%gpufix whole -q -v fix --on {size}B --context 0 --time-limit 300")
        fix = shell.ns["fix"]
        if not fix.fits or any(each.proof not in ("same", "rounding") for each in fix.changes):
            verdict = "changes the numbers" if fix.fits else "no fix"
        elif not runs_on_a_stand_in(name, fix.cell, size):
            verdict = "RUNS OUT"
        else:
            try:
                torch.testing.assert_close(outcome(shell, name, fix.cell), expected, rtol=1e-3, atol=1e-4)
                verdict, plans[size] = "rescued", fix.cell
            except AssertionError:
                verdict = "OTHER VALUES"
        row(f"{name}, {share:.0%} ({seconds:.0f} s)", verdict, ", ".join(each.kind for each in fix.changes))
    ratio = highest_cost_ratio(shell, name, plans)
    row(f"{name}, cost over a plain plan's", f"{ratio:.2f}" if ratio else "none fits", "1.2")
    return len(plans)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        run_within(*json.loads(sys.argv[2]))
    else:
        names = [each for each in PROGRAMS if any(word in each for word in sys.argv[1:] or [""])]
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:  # Each has a shell of its own.
            total = sum(pool.map(rescued, names, chunksize=1))
        row("Rescued with the same results", f"{total} of {len(SHARES) * len(names)}", "90%")
