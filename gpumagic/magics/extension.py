"""Register the magics and the hooks, and take them away again."""

import functools
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from IPython.core import completer
from IPython.core.magic import needs_local_scope, no_var_expand
from IPython.display import display
from traitlets import Bool
from traitlets.config import Configurable

from gpumagic.api.failures import keeps_nothing_on_failure
from gpumagic.capture.host.progress_file import take_killed_here
from gpumagic.display import running_cell
from gpumagic.magics import (
    completion,
    freezing,
    gpufit,
    gpufix,
    gpumem,
    gpuwatch,
    gpuwho_gpufree,
    offload_recompute,
)
from gpumagic.magics.cell_transformer import Beginnings, CellWrapper
from gpumagic.magics.options import Parser
from gpumagic.record.gaps import faults_ignored
from gpumagic.record.report import CellText


class GpuMagic(Configurable):
    """The settings that `%config GpuMagic` shows."""

    explain_errors = Bool(True, help="Explain an out-of-memory error in any cell, under its traceback.").tag(
        config=True
    )


class Extension:
    ATTRIBUTE = "gpumagic"

    def __init__(self, shell: Any) -> None:
        self._shell, self._undo = shell, ExitStack()
        self._settings = GpuMagic(parent=shell)
        shell.configurables.append(self._settings)
        self._undo.callback(shell.configurables.remove, self._settings)
        self.last_cell: Any = None
        """What `%gpufix` works on: a report, or the text of a cell that ran out of memory."""
        self.model_runs: Any = None
        """For the freeze panel. It is made at the first report, since it needs PyTorch."""
        self.failed_at: dict[int, int] = {}
        """The line at which each cell that failed did so."""
        self._gpumem = gpumem.GpuMem(shell, self._remember)
        self._register(gpufix.PARSER, functools.partial(gpufix.gpufix, shell), "line")
        self._register(gpumem.PARSER, self._gpumem, "line", "cell")
        self._register(gpuwho_gpufree.WHO, functools.partial(gpuwho_gpufree.gpuwho, shell), "line")
        self._register(gpuwho_gpufree.FREE, functools.partial(gpuwho_gpufree.gpufree, shell), "line")
        self._register(freezing.FREEZE, functools.partial(freezing.freeze, shell), "line", "cell")
        self._register(freezing.UNFREEZE, functools.partial(freezing.unfreeze, shell), "line")
        self._register(offload_recompute.OFFLOAD, functools.partial(offload_recompute.offload, shell), "line")
        self._register(offload_recompute.RECOMPUTE, functools.partial(offload_recompute.recompute, shell), "line")
        self._register(gpufit.FIT, functools.partial(gpufit.gpufit, shell), "line", "cell")
        self._register(gpuwatch.WATCH, watch := gpuwatch.GpuWatch(shell), "line")
        self._undo.callback(watch.close)
        self._complete_paths("%freeze", "%%freeze", "%unfreeze", "%offload", "%recompute")
        beginnings: Beginnings = {
            "gpumem": (self._gpumem.wraps, self._gpumem.begin),
            "freeze": (lambda line: True, functools.partial(freezing.begin, shell)),
        }
        self._cells = CellWrapper(shell, self.ATTRIBUTE, beginnings)
        self._undo.callback(self._cells.close)
        self._listen("post_run_cell", self._note_failure)
        self._listen("post_run_cell", self._explain_error)
        self._listen("pre_run_cell", lambda info: running_cell.begin())
        self._listen("post_run_cell", lambda result: running_cell.end())
        self._undo.callback(running_cell.forget)
        if shell.displayhook.exec_result is not None:
            running_cell.begin()
        _tell_of_killed_runs()

    @keeps_nothing_on_failure
    def __call__(self, magic: str, line: str) -> None:
        """What the first line of a wrapped cell calls."""
        self._cells.begin(magic, line, sys._getframe(2))

    def close(self) -> None:
        self._undo.close()

    def _remember(self, report: Any) -> None:
        from gpumagic.api.model_runs import ModelRuns
        from gpumagic.magics.notebook import Notebook

        self.last_cell = report
        with faults_ignored():
            self.model_runs = self.model_runs or ModelRuns(functools.partial(Notebook, self._shell))
            self.model_runs.note(report)

    def _register(self, parser: Parser, function: Callable[..., object], *kinds: str) -> None:
        @keeps_nothing_on_failure
        def magic(*args: Any, **kwargs: Any) -> object:
            return function(*args, **kwargs)

        name, manager = parser.prog.lstrip("%"), self._shell.magics_manager
        magic.__name__, magic.__doc__ = name, parser.format_help()
        no_var_expand(needs_local_scope(magic) if function is self._gpumem else magic)
        for kind in kinds:
            manager.magics[kind][name] = magic
            self._undo.callback(manager.magics[kind].pop, name, None)

    def _complete_paths(self, *commands: str) -> None:
        # From IPython 8.6. Only this way keeps Jedi's methods out of the list.
        if hasattr(completer, "context_matcher"):
            matcher = completer.context_matcher(priority=100)(completion.matcher_for(self._shell, commands))
            self._shell.Completer.custom_matchers.append(matcher)
            self._undo.callback(self._shell.Completer.custom_matchers.remove, matcher)
            return
        for command in commands:
            self._shell.set_hook("complete_command", completion.complete, str_key=command)
            self._undo.callback(self._shell.strdispatchers["complete_command"].strs.pop, command, None)

    def _listen(self, event: str, callback: Callable[..., None]) -> None:
        self._shell.events.register(event, callback)
        self._undo.callback(self._shell.events.unregister, event, callback)

    def _note_failure(self, result: Any) -> None:
        if result is not None and not result.success and result.execution_count:
            frames = traceback.walk_tb(getattr(result.error_in_exec, "__traceback__", None))
            lines = (line for frame, line in frames if frame.f_globals is self._shell.user_global_ns)
            self.failed_at[result.execution_count] = next(lines, 1) or 1

    def _explain_error(self, result: Any) -> None:
        error, explained, self._gpumem.explained = getattr(result, "error_in_exec", None), self._gpumem.explained, None
        if error is None or id(error) == explained or "torch" not in sys.modules:
            return
        if isinstance(error, RuntimeError | MemoryError) or error.__cause__:
            with faults_ignored():
                from gpumagic.api.explain_oom import explain
                from gpumagic.capture.gpu.oom_errors import refusal_in
                from gpumagic.magics.notebook import Notebook

                if refusal_in(error):
                    self.last_cell = CellText("<cell>", 1, tuple(result.info.raw_cell.splitlines()))
                if self._settings.explain_errors and (message := explain(error, Notebook(self._shell))):
                    display(message)


def _tell_of_killed_runs() -> None:
    with faults_ignored():
        for progress in take_killed_here():
            from gpumagic.display.killed_run import killed_run

            display(killed_run(progress))
