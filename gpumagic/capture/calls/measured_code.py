"""The measured code: which running code objects belong to it, and at which of its lines."""

import ast
import inspect
import linecache
from collections.abc import Callable
from types import CodeType, FrameType

from gpumagic.internals.user_code import is_user_file
from gpumagic.record.report import CellText
from gpumagic.record.trace import SourceFile

_TIMED = ("<timed exec>", "<timed eval>")


def read_file(filename: str) -> SourceFile:
    return SourceFile(None, [line.rstrip("\r\n") for line in linecache.getlines(filename)])


class MeasuredCode:
    """`shift` is what to add to a running line's number to get the editor's."""

    def __init__(
        self, text: CellText, shift: int = 0, number: int | None = None, read: Callable[[str], SourceFile] = read_file
    ) -> None:
        self.text, self._number, self._read = text, number, read
        self._shifts: dict[str, int | None] = {text.file: shift}
        self._timed: dict[int, tuple[CodeType, int]] = {}
        self.lines = range(text.first, text.first + len(text.lines))
        magics = [index for index, line in enumerate(text.lines) if line.lstrip().startswith("%%")]
        self._body = magics[-1] + 1 if magics else 0

    @classmethod
    def around(cls, frame: FrameType, read: Callable[[str], SourceFile] = read_file) -> "MeasuredCode":
        """The `with` block that `frame` is entering, or else the rest of its function or file."""
        filename, line = frame.f_code.co_filename, frame.f_lineno
        source = read(filename)
        last = _end_of_block("\n".join(source.lines), line) or len(source.lines)
        return cls(CellText(filename, line, tuple(source.lines[line - 1 : last])), 0, source.cell, read)

    def shift_of(self, code: CodeType) -> int | None:
        """None for code from elsewhere. A cell magic below ours runs the rest of the cell under another file name."""
        filename = code.co_filename
        if filename in _TIMED and filename != self.text.file:
            if code.co_name == "<module>" and self._body and not self._timed_is_inline():
                self._adopt(code, self._body + self._blank_lines())
            return self._timed[id(code)][1] if id(code) in self._timed else None
        if filename not in self._shifts:
            self._shifts[filename] = self._shift_of_tail(filename) if self._body and is_user_file(filename) else None
        return self._shifts[filename]

    def has_more_after(self, frame: FrameType) -> bool:
        """Whether the frame runs one statement of a cell, as IPython does, and others follow."""
        last = max((line for _, _, line in frame.f_code.co_lines() if line), default=0) + (
            self.shift_of(frame.f_code) or 0
        )
        rest = self.text.lines[last + 1 - self.text.first :]
        is_top_level = not frame.f_code.co_flags & inspect.CO_NEWLOCALS  # Its name differs between IPython's versions.
        return is_top_level and any(line[:1] not in " \t#)]" for line in rest)

    def source(self, filename: str) -> SourceFile:
        if filename == self.text.file and self.text.first == 1:
            return SourceFile(self._number, self.text.lines)
        return self._read(filename)

    def _timed_is_inline(self) -> bool:
        """`%time statement` compiles one line of the cell under the same name as `%%time` does all of it."""
        return not any(line.lstrip().startswith("%%time") for line in self.text.lines[: self._body])

    def _adopt(self, code: CodeType, shift: int) -> None:
        self._timed[id(code)] = (code, shift)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._adopt(constant, shift)

    def _blank_lines(self) -> int:
        return next((count for count, line in enumerate(self.text.lines[self._body :]) if line.strip()), 0)

    def _shift_of_tail(self, filename: str) -> int | None:
        shift = self._body + self._blank_lines()
        ours, theirs = (
            "".join("".join(lines).split()) for lines in (self.text.lines[shift:], read_file(filename).lines)
        )
        return shift if ours and ours == theirs else None


def _end_of_block(source: str, line: int) -> int | None:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return None
    blocks = [node for node in nodes if isinstance(node, ast.With) and node.lineno <= line <= node.body[0].lineno]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    around = [node for node in functions if node.lineno <= line <= (node.end_lineno or 0)]
    if blocks:
        return blocks[0].end_lineno
    return around[-1].end_lineno if around else None
