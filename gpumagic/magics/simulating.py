"""`%%gpufit`, and what it shares with `%%gpumem --on`."""

import argparse
import ast
import math
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from gpumagic.magics.options import Parser, as_usage_error, deliver, variable_name

if TYPE_CHECKING:
    from gpumagic.dryrun.job import Setting


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return seconds


def add_options(parser: Parser, with_after: bool = True) -> None:
    parser.add_argument(
        "--on", metavar="CARDS", help="Predict on simulated cards: 24GiB, 2x11GiB, T4, A100-80GB, T4,A10."
    )
    if with_after:
        parser.add_argument(
            "--after", metavar="NAME", help="First replay the cells behind this earlier simulated report."
        )
    parser.add_argument(
        "--context", metavar="SIZE", help="What the CUDA context takes on each simulated card (default 500MiB)."
    )
    parser.add_argument(
        "--time-limit", metavar="SECONDS", type=_seconds, help="How long one simulation may run (default 60)."
    )


FIT = Parser(
    "%%gpufit",
    "Find the largest value of a variable with which the cell fits, and what each remedy would save. The cell runs "
    "in a simulation, which changes no variable.",
    """
%%gpufit batch_size                         on this machine's cards
%%gpufit batch_size --on T4 -q -v fit       on a T4; the answer is in `fit.largest`
%%gpufit --on 2x11GiB --context 300MiB      only the table of remedies
%%gpufit n --on L4 --after setup            after the cell behind the simulated report `setup`
%%gpufit n --on L4 --time-limit 300         see more of a long loop
""",
    "the result",
)
FIT.add_argument(
    "name", metavar="VARIABLE", nargs="?", type=variable_name, help="A whole number, set in the cell or before it."
)
add_options(FIT)


def setting_for(shell: Any, options: argparse.Namespace, lines: tuple[str, ...], body: str) -> "Setting":
    """`lines` are the cell as the editor shows it, and `body` is what follows the magic."""
    from gpumagic.api.report import Report
    from gpumagic.api.simulating import make_setting
    from gpumagic.dryrun.job import Cell
    from gpumagic.magics.notebook import Notebook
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
        return make_setting(Notebook(shell), cells, options.on, options.context)


def predict(shell: Any, options: argparse.Namespace, lines: tuple[str, ...], body: str) -> Any:
    from gpumagic.api import simulating
    from gpumagic.capture.budget import Budget
    from gpumagic.dryrun.job import Trial

    trial = Trial(options.time_limit or simulating.DEFAULT_SECONDS, Budget.of(options.detail).steps)
    report = simulating.predict(setting_for(shell, options, lines, body), trial, options.quiet)
    report._machine = (options.on, options.context)
    return report


def gpufit(shell: Any, line: str, cell: str) -> None:
    options = FIT.read(line)
    from gpumagic.api.batch_search import find_fit
    from gpumagic.api.simulating import DEFAULT_SECONDS

    setting = setting_for(shell, options, (f"%%gpufit {line}", *cell.splitlines()), cell)
    start = _first_value(shell, options.name, setting) if options.name else 1
    deliver(
        shell, options, find_fit(setting, options.name, start, options.time_limit or DEFAULT_SECONDS, options.quiet)
    )


def _first_value(shell: Any, name: str, setting: "Setting") -> int:
    values = [shell.user_ns[name]] if name in shell.user_ns else []
    for node in (node for cell in setting.cells for node in ast.walk(ast.parse(cell.python))):
        targets = (
            node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
        )
        for target in targets:
            given = getattr(node, "value", None)
            pairs = zip(getattr(target, "elts", [target]), getattr(given, "elts", [given]), strict=False)
            values += [
                getattr(value, "value", 8) if isinstance(value, ast.Constant) else 8
                for each, value in pairs
                if getattr(each, "id", None) == name
            ]
    if not values or type(values[-1]) is not int or values[-1] < 1:
        raise UsageError(f"`{name}` should be a whole number of 1 or more, set in the cell or before it.")
    return int(values[-1])
