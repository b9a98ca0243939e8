"""Keep the variables of a script's `main()` after it has returned, so that they can be listed among the holders."""

import ast
import sys
from types import FrameType
from typing import Any

from gpumagic.internals import user_code

_CLOSING_CALLS = ("print", "exit", "info", "destroy_process_group", "finish", "close")


class MainFunction:
    """Only for the call with which the script ends. Any other function's variables would raise a later peak."""

    def __init__(self, source: str, file: str) -> None:
        self.frame: FrameType | None = None
        self._file = file
        self._lines, self._name = _last_call(source) or (range(0), "")

    def watch(self) -> None:
        if self._name and sys.getprofile() is None:
            sys.setprofile(self._on_event)

    def release(self) -> None:
        self.frame = None
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if event == "call" and code.co_name == self._name and user_code.is_user_file(code.co_filename):
            caller = frame.f_back
            while caller and (caller.f_code.co_name, caller.f_code.co_filename) != ("<module>", self._file):
                caller = caller.f_back
            if caller and caller.f_lineno in self._lines:
                self.frame = frame
                sys.setprofile(None)


def _last_call(source: str) -> tuple[range, str] | None:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return None
    outermost = (node for statement in tree.body if not hasattr(statement, "name") for node in ast.walk(statement))
    if any(isinstance(node, ast.For | ast.While) for node in outermost):  # Watching its calls would slow that work.
        return None
    nodes = list(ast.walk(tree))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    defined |= {alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    body = list(tree.body)
    while body:
        last = body.pop()
        if isinstance(last, ast.If | ast.With | ast.Try):
            body = list(last.body)
        elif not isinstance(last, ast.Expr | ast.Raise | ast.Assign):
            return None
        elif names := [name for name in _functions_in(last) if name in defined or name == "main"]:
            return range(last.lineno, (last.end_lineno or 0) + 1), names[0]
        elif not isinstance(last, ast.Expr) or not set(_functions_in(last)) <= set(_CLOSING_CALLS):
            return None
    return None


def _functions_in(statement: ast.stmt) -> list[str]:
    """Those that it calls, outermost first. A function that is a call's one argument counts, as in `Fire(main)`."""
    names = []
    for node in ast.walk(statement):
        if isinstance(node, ast.ListComp | ast.GeneratorExp | ast.DictComp | ast.SetComp):
            return ["(a loop)"]
        if isinstance(node, ast.Call):
            name = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
            given = [getattr(argument, "id", "") for argument in node.args]
            names += [*(given if len(given) == 1 and given[0] and name not in _CLOSING_CALLS else ()), name]
    return names
