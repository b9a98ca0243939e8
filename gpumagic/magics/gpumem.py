"""`%%gpumem` and `%gpumem`."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from gpumagic.magics import simulating, statements
from gpumagic.magics.cell_transformer import RunningCell, Work, lines_as_shown
from gpumagic.magics.options import Parser, as_usage_error, deliver
from gpumagic.record import option_values
from gpumagic.record.gaps import Gaps

if TYPE_CHECKING:
    from gpumagic.api.report import Report


PARSER = Parser(
    "%%gpumem",
    "Measure the cell's memory on every device, and explain it. `%gpumem STATEMENT` measures one line.",
    """
%%gpumem                        measure, and show the report
%%gpumem -q -v before           show nothing, and keep the report in `before`
%%gpumem --detail all           follow every step line by line
%%gpumem --save run.html        also write the report to a file
%%gpumem --keep-frames          leave a failed call's variables for %debug
%%gpumem --full                 in a terminal, fold nothing away
%%gpumem --vs before            show what changed since that report
%%gpumem --on 2x11GiB -v setup  predict on two simulated GPUs
%%gpumem --on T4 --after setup --context 300MiB --time-limit 120
%gpumem model(batch)            measure one statement
""",
    "the report",
)
PARSER.add_argument(
    "--detail",
    metavar="N|all",
    type=option_values.detail,
    default=3,
    help="Follow the first N optimizer steps line by line (default 3). Later steps are only counted, which is cheap.",
)
PARSER.add_argument(
    "--save",
    metavar="FILE",
    help="Write the report: .json for Report.load, a standalone .html, or a .pickle for PyTorch's memory viewer.",
)
PARSER.add_argument(
    "--keep-frames",
    action="store_true",
    help=(
        "After an out-of-memory error, keep the failed call's variables for %%debug. "
        "That goes for an earlier error too."
    ),
)
PARSER.add_argument("--full", action="store_true", help="As text, also show the details of an out-of-memory report.")
PARSER.add_argument("--vs", metavar="NAME", help="Compare with an earlier report: a variable, or a saved .json file.")
simulating.add_options(PARSER)


class GpuMem:
    def __init__(self, shell: Any, remember: Callable[["Report"], None]) -> None:
        self._shell, self._remember = shell, remember
        self.explained: int | None = None
        """The id of the last error that a report explained."""

    def wraps(self, line: str) -> bool:
        """A simulated cell must not run here, so that one goes to the magic proper."""
        try:
            return PARSER.read(line).on is None
        except UsageError:  # The magic proper says what is wrong, and runs nothing.
            return False

    def begin(self, line: str, cell: RunningCell) -> Work:
        return self._begin(PARSER.read(line), cell, 1)

    def __call__(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> object:
        if cell is not None:
            options = PARSER.read(line)
            source = cell
            lines = lines_as_shown(self._shell, f"%%gpumem {line}", cell)
            first = 1
        else:
            options, source = PARSER.read_before_code(line)
            lines, first = (source,), self._line_in_cell(line)
            if not source:
                raise UsageError("`%gpumem` needs a statement to measure. For a whole cell, start it with `%%gpumem`.")
        if options.on is not None:
            finish = self._finisher(options)
            finish(simulating.predict(self._shell, options, lines, source))
            return None
        filename, run = statements.prepare(
            self._shell, source, first + (len(lines) - len(cell.splitlines()) if cell is not None else 0), local_ns
        )
        start, end = self._begin(options, RunningCell(filename, lines, 0, None), first)
        try:
            start()
            value = run()
        except BaseException as error:
            end(error)
            raise
        end(None)
        return value

    def _line_in_cell(self, line: str) -> int:
        running = self._shell.displayhook.exec_result
        lines = running.info.raw_cell.splitlines() if running else []
        return next((number for number, text in enumerate(lines, 1) if "%gpumem " in text and line in text), 1)

    def _begin(self, options: argparse.Namespace, cell: RunningCell, first: int) -> Work:
        if options.after or options.context or options.time_limit:
            raise UsageError(
                "`--after`, `--context` and `--time-limit` are for simulations. Add `--on`, as in `--on T4`."
            )
        from gpumagic.api.measuring import Measurement
        from gpumagic.capture.budget import Budget
        from gpumagic.capture.calls.measured_code import MeasuredCode
        from gpumagic.capture.recording import Recording
        from gpumagic.magics.notebook import Notebook
        from gpumagic.record.report import CellText

        finish = self._finisher(options)
        notebook = Notebook(self._shell, result=cell.result)
        number = cell.result.execution_count if cell.result else None
        measurement = Measurement(Budget.of(options.detail), options.keep_frames)

        code = MeasuredCode(
            CellText(cell.filename, first, cell.lines), cell.shift, number, notebook.without_frame().read
        )
        with as_usage_error(RuntimeError):
            Recording.check_thread()

        def end(error: BaseException | None) -> None:
            try:
                measurement.stop(notebook, error)
            finally:
                measurement.abandon()
            self.explained = id(error)
            finish(measurement.report)

        return lambda: measurement.start(code, cell.frame, notebook), end

    def _finisher(self, options: argparse.Namespace) -> Callable[["Report"], None]:
        """Files and names are checked now: before the cell runs, and before it can change the folder."""
        from gpumagic.api.report import writable

        with as_usage_error(ValueError, OSError):
            target = options.save and writable(self._shell.var_expand(options.save))
            name = self._shell.var_expand(options.vs or "")
            earlier = name and stored_report(self._shell, name)

        def finish(report: "Report") -> None:
            self._remember(report)
            report._is_full = options.full
            gaps = Gaps()
            with gaps.guard("its display"):
                if earlier:
                    report._compare_with(earlier, name)
                deliver(self._shell, options, report)
            for fault in gaps.faults:
                print(f"gpumagic could not show the report.\n{fault}", file=sys.stderr)
            if target:
                is_saved, words = report._save_and_tell(target)
                if not (is_saved and options.quiet):
                    print(words, file=sys.stdout if is_saved else sys.stderr)

        return finish


def stored_report(shell: Any, name: str) -> "Report":
    from gpumagic.api.report import Report

    if isinstance(stored := shell.user_ns.get(name), Report):
        return stored
    if not Path(name).expanduser().is_file():
        raise UsageError(
            f"`{name}` is neither a stored report nor a file. Make one with `-v NAME` or `--save FILE.json`."
        )
    return Report.load(name)
