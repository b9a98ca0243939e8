"""A notebook as a workspace: its variables, its cells, and what IPython keeps."""

import re
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

from IPython.core.getipython import get_ipython

from gpumagic.record.trace import SourceFile
from gpumagic.retention.roots import Root
from gpumagic.workspace import Workspace

_RECENT = ("_", "__", "___")
_SIMULATED = re.compile(r"(\s*#.*\n)*\s*%%(gpufit\b|gpumem\b.*--on\b)")


def offer_to_api() -> None:
    """The Python functions see the notebook too, whether or not the extension is loaded."""
    Workspace.find_notebook = lambda frame: Notebook(shell, frame) if (shell := get_ipython()) else None


class Notebook(Workspace):
    """`result` is the measured cell's own: what it displayed is no leftover yet."""

    def __init__(self, shell: Any, frame: FrameType | None = None, result: Any = None) -> None:
        super().__init__(shell.user_ns, frame)
        self._shell, self._result = shell, result

    def variables(self) -> list[Root]:
        hidden, missing = self._shell.user_ns_hidden, object()
        return [root for root in super().variables() if hidden.get(root.path, missing) is not root.value]

    def hidden_roots(self) -> list[Root]:
        shell, result = self._shell, self._result
        outputs = dict(self._outputs())
        fresh = []
        if result is not None and result.result is not None:
            fresh.append(
                Root(f"Out[{result.execution_count}]" if result.execution_count else "_", result.result, "fresh")
            )
            outputs = {number: value for number, value in outputs.items() if value is not result.result}
        older = [value for value in self._recent() if not fresh or value is not result.result]
        numbered = {name: value for name, value in shell.user_ns_hidden.items() if re.fullmatch(r"_\d+", name)}
        older += [value for name, value in numbered.items() if not fresh or value is not result.result]
        scripts = [list(vars(module).values()) for module in getattr(shell, "_main_mod_cache", {}).values()]
        return [*fresh, Root("Out", outputs, "output"), Root("_", older, "output"), Root("%run", scripts, "script")]

    def last_errors(self) -> list[object]:
        shell = self._shell
        failed = getattr(shell.last_execution_result, "error_in_exec", None)
        return [*super().last_errors(), getattr(shell.InteractiveTB, "tb", None), failed]

    def forget_errors(self) -> None:
        super().forget_errors()
        self._shell.InteractiveTB.tb = None
        if getattr(self._shell.last_execution_result, "error_in_exec", None):
            self._shell.last_execution_result = None

    def forget_outputs(self, holds_tensors: Callable[[object], bool]) -> list[str]:
        shell, outputs = self._shell, self._outputs()
        names = [name for name in shell.user_ns_hidden if re.fullmatch(r"_{1,3}|_\d+", name)]
        values = [*outputs.values(), *self._recent(), *(shell.user_ns_hidden[name] for name in names)]
        doomed = {key: value for key, value in {id(value): value for value in values}.items() if holds_tensors(value)}
        dropped = [number for number, value in outputs.items() if id(value) in doomed]
        for number in dropped:
            del outputs[number]
        for name in names:
            if id(value := shell.user_ns_hidden[name]) in doomed:
                for table in (shell.user_ns, shell.user_ns_hidden):
                    if name in table and table[name] is value:
                        # The display hook stops updating `_` for good once it differs from its own copy.
                        if name in _RECENT:
                            table.__setitem__(name, "")
                        else:
                            table.pop(name)
        for name in _RECENT:
            if id(getattr(shell.displayhook, name, None)) in doomed:
                setattr(shell.displayhook, name, "")
        if id(getattr(shell.last_execution_result, "result", None)) in doomed:
            shell.last_execution_result.result = None
        return [f"Out[{number}]" for number in dropped] or (["_"] if doomed else [])

    def forget_script_variables(self) -> None:
        """A function from the script still needs the rest of its globals, so only what no such function names goes."""
        for script in getattr(self._shell, "_main_mod_cache", {}).values():
            own = vars(script)
            members = (
                member
                for value in own.values()
                for member in (vars(value).values() if isinstance(value, type) else [value])
            )
            codes = [
                function.__code__
                for function in members
                if isinstance(function, FunctionType) and function.__globals__ is own
            ]
            for code in codes:
                codes += (constant for constant in code.co_consts if isinstance(constant, CodeType))
            named = {name for code in codes for name in code.co_names}
            for name in [name for name in own if name not in named and not name.startswith("__")]:
                del own[name]

    def last_cell(self) -> Any:
        return getattr(getattr(self._shell, "gpumagic", None), "last_cell", None)

    def earlier_cells(self) -> list[SourceFile]:
        history = list(enumerate(self._shell.history_manager.input_hist_raw))[1:-1]
        failed_at = getattr(getattr(self._shell, "gpumagic", None), "failed_at", {})
        ran = ((number, text.split("\n")) for number, text in history if not _SIMULATED.match(text))
        return [SourceFile(number, lines, failed_at.get(number)) for number, lines in ran]

    def as_python(self, source: str) -> str:
        return str(self._shell.transform_cell(source))

    def read(self, filename: str) -> SourceFile:
        named = re.match(r"<ipython-input-(\d+)-", filename)
        number = int(named[1]) if named else getattr(self._shell.compile, "_filename_map", {}).get(filename)
        source = super().read(filename)
        return SourceFile(number if number is not None else self._number_of(source), source.lines)

    def _number_of(self, source: SourceFile) -> int | None:
        """Older kernels name a cell's file after its text alone."""
        text, history = "\n".join(source.lines).strip(), self._shell.history_manager.input_hist_parsed
        return next((n for n in reversed(range(1, len(history))) if history[n].strip() == text), None) if text else None

    def _outputs(self) -> dict[int, object]:
        outputs: dict[int, object] = self._shell.history_manager.output_hist
        return outputs

    def _recent(self) -> list[object]:
        shell = self._shell
        return [
            *(getattr(shell.displayhook, name, None) for name in _RECENT),
            getattr(shell.last_execution_result, "result", None),
        ]
