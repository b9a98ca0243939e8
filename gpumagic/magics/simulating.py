"""What the magics that simulate have in common."""

import argparse
import ast
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from gpumagic.magics.options import Parser, as_usage_error, interrupted_in_one_line
from gpumagic.record.option_values import seconds

if TYPE_CHECKING:
    from gpumagic.dryrun.job import SimulationSetup


def add_options(parser: Parser, with_after: bool = True) -> None:
    parser.add_argument(
        "--on", metavar="GPUS", help="Predict on simulated GPUs: 24GiB, 2x11GiB, T4, T4x2, T4,A10 or 'NVIDIA L4'."
    )
    if with_after:
        parser.add_argument(
            "--after", metavar="NAME", help="First replay the cells behind this earlier simulated report."
        )
    parser.add_argument(
        "--context",
        metavar="SIZE",
        help="What the CUDA context takes on each simulated GPU (default: the GPU's own, or 500MiB).",
    )
    parser.add_argument(
        "--time-limit", metavar="SECONDS", type=seconds, help="How long one simulation may run (default 60)."
    )


def setting_for(
    shell: Any, options: argparse.Namespace, lines: tuple[str, ...], body: str, variable: str | None = None
) -> "SimulationSetup":
    """`lines` are the cell as the editor shows it, and `body` is what follows the magic."""
    from gpumagic.api.report import Report
    from gpumagic.dryrun.job import Cell
    from gpumagic.magics.notebook import Notebook
    from gpumagic.planner.setup import make_setup
    from gpumagic.record.report import CellText

    earlier = shell.user_ns.get(options.after) if options.after else None
    if options.after and not (isinstance(earlier, Report) and earlier._cells):
        raise UsageError(
            f"`{options.after}` is not a report simulated in this notebook. Make one with `%%gpumem --on ... -v "
            f"{options.after}`."
        )
    before = earlier._cells if earlier else ()
    python = "\n" * (len(lines) - len(body.lstrip("\n").splitlines())) + shell.transform_cell(body)
    ast.parse(python, "<cell>")
    running = shell.displayhook.exec_result
    number = running.execution_count if running else None
    cells = [*before, Cell(CellText(f"<ipython-input-{number or 0}-simulated{len(before)}>", 1, lines), python, number)]
    with as_usage_error(ValueError):
        return make_setup(Notebook(shell), cells, options.on, options.context, variable=variable)


def predict(shell: Any, options: argparse.Namespace, lines: tuple[str, ...], body: str) -> Any:
    from gpumagic.api import simulating
    from gpumagic.capture.budget import Budget
    from gpumagic.dryrun.job import Trial
    from gpumagic.planner.simulation import DEFAULT_SECONDS

    trial = Trial(options.time_limit or DEFAULT_SECONDS, Budget.of(options.detail).steps)
    with interrupted_in_one_line("The simulation"):
        report = simulating.predict(setting_for(shell, options, lines, body), trial, options.quiet)
    report._machine = (options.on, options.context)
    return report
