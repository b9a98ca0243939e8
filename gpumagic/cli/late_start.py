"""Begin to measure only after a script's opening lines, which may set variables that PyTorch reads as it loads."""

import ast
import sys
import threading
from collections.abc import Callable
from itertools import takewhile
from types import FrameType
from typing import Any

from gpumagic.cli.script import Script
from gpumagic.internals import call_stack
from gpumagic.internals.on_import import after_import

_WORK = (ast.For, ast.While, ast.With, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class LateStart:
    """Calls `begin` once, with the script's frame: when PyTorch has been imported, or the opening imports are over."""

    def __init__(self, script: Script, begin: Callable[[FrameType | None], None]) -> None:
        self._file, self._begin, self._first_line = script.text.file, begin, _after_imports(script.source)
        self._frame: FrameType | None = None
        self.has_begun = False

    def watch(self) -> None:
        if sys.gettrace() is not None:  # A debugger or a coverage tool has the hook.
            return self.now()
        after_import("torch", lambda _: self.now() if threading.current_thread() is threading.main_thread() else None)
        return None if self.has_begun else sys.settrace(self._on_call)

    def now(self) -> None:
        if not self.has_begun:
            self.cancel()
            frames = call_stack.stack(sys._getframe())
            self._begin(next((frame for frame in frames if self._is_script(frame)), None))

    def cancel(self) -> None:
        self.has_begun = True
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        if self._frame is not None:
            self._frame.f_trace, self._frame = None, None

    def _is_script(self, frame: FrameType) -> bool:
        return frame.f_code.co_name == "<module>" and frame.f_code.co_filename == self._file

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._frame is None and self._is_script(frame):
            self._frame = frame
            return self._on_line
        return None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and frame.f_lineno >= self._first_line:
            self.now()
            if frame.f_trace:  # The measurement's own tracer has not seen this line begin.
                frame.f_trace(frame, event, argument)
        return frame.f_trace


def _after_imports(source: str) -> int:
    try:
        opening = list(takewhile(lambda node: not isinstance(node, _WORK), ast.parse(source).body))
    except (SyntaxError, ValueError):  # Running it will say so.
        return 1
    imports = (node for node in opening if isinstance(node, ast.Import | ast.ImportFrom))
    return 1 + max((node.end_lineno or 0 for node in imports), default=0)
