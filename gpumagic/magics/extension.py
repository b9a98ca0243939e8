"""Register the magics and the hooks, and take them away again."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from IPython.core.magic import needs_local_scope, no_var_expand
from IPython.display import display
from traitlets import Bool
from traitlets.config import Configurable

from gpumagic.magics import gpumem, holding
from gpumagic.magics.cells import CellWrapper
from gpumagic.magics.options import Parser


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
        self._gpumem = gpumem.GpuMem(shell)
        self._register(gpumem.PARSER, self._gpumem, "line", "cell")
        self._register(holding.WHO, functools.partial(holding.gpuwho, shell), "line")
        self._register(holding.FREE, functools.partial(holding.gpufree, shell), "line")
        self._cells = CellWrapper(shell, self.ATTRIBUTE, {"gpumem": (self._gpumem.wraps, self._gpumem.begin)})
        self._undo.callback(self._cells.close)
        self._listen("post_run_cell", self._explain_error)

    def __call__(self, magic: str, line: str) -> None:
        """What the first line of a wrapped cell calls."""
        self._cells.begin(magic, line, sys._getframe(1))

    def close(self) -> None:
        self._undo.close()

    def _register(self, parser: Parser, function: Callable[..., object], *kinds: str) -> None:
        def magic(*args: Any, **kwargs: Any) -> object:
            return function(*args, **kwargs)

        name, manager = parser.prog.lstrip("%"), self._shell.magics_manager
        magic.__name__, magic.__doc__ = name, parser.format_help()
        no_var_expand(needs_local_scope(magic) if function is self._gpumem else magic)
        for kind in kinds:
            manager.magics[kind][name] = magic
            self._undo.callback(manager.magics[kind].pop, name, None)

    def _listen(self, event: str, callback: Callable[..., None]) -> None:
        self._shell.events.register(event, callback)
        self._undo.callback(self._shell.events.unregister, event, callback)

    def _explain_error(self, result: Any) -> None:
        error, explained, self._gpumem.explained = getattr(result, "error_in_exec", None), self._gpumem.explained, None
        if error is None or id(error) == explained or "torch" not in sys.modules or not self._settings.explain_errors:
            return
        if isinstance(error, RuntimeError | MemoryError) or error.__cause__:
            with suppress(Exception):
                from gpumagic.api.aftermath import explain
                from gpumagic.magics.notebook import Notebook

                if message := explain(error, Notebook(self._shell)):
                    display(message)
