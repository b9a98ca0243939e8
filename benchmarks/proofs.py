"""What numbering every tensor, and collecting the results, adds to the time of a simulation.

PYTHON -m benchmarks.proofs [WORD]
"""

import statistics
import sys
import time

from benchmarks.harness import Shell, row
from benchmarks.workloads import WORKLOADS
from gpumagic.dryrun.job import Trial
from gpumagic.magics.notebook import Notebook
from gpumagic.planner.setup import cell_of, make_setup
from gpumagic.planner.simulation import simulator
from gpumagic.record.report import CellText

NAMES = ("ResNet-50", "TransformerEncoder", "GPT-2", "Llama with LoRA", "LSTM", "GAN")
PAIRS = 5


def ratios(shell, source):
    """Of trials in one simulator, so that its start, which would hide the cost, does not count."""
    workspace = Notebook(shell.ipython)
    cell = cell_of(workspace, CellText("<cell>", 1, tuple(source.strip().split("\n"))), None)
    with simulator(make_setup(workspace, [cell], "A100", None), quiet=True) as (running, _):

        def seconds(is_numbered):
            start = time.perf_counter()
            result = running.run(Trial(600, is_unlimited=True, is_numbered=is_numbered))
            assert result.is_complete and (result.results is not None) == is_numbered, result.obstacle
            return time.perf_counter() - start

        seconds(False)
        return [seconds(True) / seconds(False) for _ in range(PAIRS)]


if __name__ == "__main__":
    shell = Shell()
    for name in (each for each in NAMES if "".join(sys.argv[1:]) in each):
        row(name, f"{statistics.median(ratios(shell, WORKLOADS[name])):.2f}", "at most 1.2")
