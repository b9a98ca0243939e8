"""`%gpuwatch`."""

import sys
from collections import deque
from contextlib import ExitStack
from typing import Any

from IPython.display import display

from gpumagic.magics.options import Parser, deliver, is_engine
from gpumagic.record.gaps import faults_ignored

WATCH = Parser(
    "%gpuwatch",
    "Show a live panel of every GPU and the host, which keeps moving while a cell runs.",
    """
%gpuwatch                       the live panel
%gpuwatch -q -v panel           the same, to display or close yourself
%gpuwatch --in-cell             for a front end that shows no updates from other threads
%gpuwatch --cells on            add a line under every cell that moves memory
%gpuwatch --cells               list the cells so far by what they added
%gpuwatch --cells off           stop adding lines
""",
    "the panel or the list",
)
WATCH.add_argument(
    "--cells",
    nargs="?",
    const="list",
    choices=("on", "off", "list"),
    metavar="on|off",
    help="Switch the line under each cell, or list the cells.",
)


WATCH.add_argument(
    "--in-cell",
    action="store_true",
    help="Draw from the running cell's own thread, and not between cells. This is the default on Colab.",
)


class GpuWatch:
    def __init__(self, shell: Any) -> None:
        self._shell, self._undo = shell, ExitStack()
        self._is_on = False
        self._cells: deque[Any] = deque(maxlen=1000)
        self._running: list[Any] = []
        self._panel: Any = None

    def __call__(self, line: str) -> None:
        options = WATCH.read(line)
        from gpumagic.api.live_panel import dials_now, live_panel
        from gpumagic.display.cell_movements import CellList
        from gpumagic.magics.notebook import Notebook

        if options.cells is None and is_engine(self._shell):
            deliver(self._shell, options, dials_now())
        elif options.cells is None:
            if self._panel is not None:  # One thread is enough, however often the cell is run.
                self._panel.give_way("A newer panel has replaced this one.")
            self._panel = live_panel(lambda: Notebook(self._shell), options.in_cell or "google.colab" in sys.modules)
            deliver(self._shell, options, self._panel)
        elif options.cells == "list":
            deliver(self._shell, options, CellList(self._cells, self._is_on))
        else:
            self.close()
            self._is_on = options.cells == "on"
            if self._is_on:
                for event, callback in (("pre_run_cell", self._before), ("post_run_cell", self._after)):
                    self._shell.events.register(event, callback)
                    self._undo.callback(self._shell.events.unregister, event, callback)

    def close(self) -> None:
        self._undo.close()
        while self._running:
            self._running.pop().finish()

    def _before(self, info: Any) -> None:
        from gpumagic.capture.gpu.cell_counters import CellCounters

        with faults_ignored():
            self._running.append(CellCounters())

    def _after(self, result: Any) -> None:
        from gpumagic.display.cell_movements import CellSummary
        from gpumagic.record.live import CellMovement

        with faults_ignored():
            if self._running and (movements := self._running.pop().finish()) and not self._running:
                self._cells.append(
                    CellMovement(result.execution_count, result.info.raw_cell.strip().partition("\n")[0], movements)
                )
                display(CellSummary(movements))
