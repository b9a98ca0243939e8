"""Run the body of a cell magic as the plain cell that it is.

A magic that runs its own body cannot match IPython in everything: top-level `await`, a trailing `;`, tracebacks, and a
failure that stops Run All. So a transformer swaps the magic's line for a call that begins its work, IPython runs the
cell, and the work ends when the cell does.
"""

import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from IPython.core import inputtransformer2

_MAGIC_LINE = re.compile(r"\s*%%(\w+)(?:\s+(.*?))?\s*", re.DOTALL)


@dataclass(frozen=True)
class RunningCell:
    """`shift` is what to add to a running line's number to get the editor's."""

    filename: str
    lines: tuple[str, ...]
    shift: int
    result: Any
    frame: FrameType | None = None


Ending = Callable[[BaseException | None], None]
Work = tuple[Callable[[], None], Ending]
"""What starts a magic's work, and what ends it. The end is called even if the start was interrupted."""
Beginnings = dict[str, tuple[Callable[[str], bool], Callable[[str, RunningCell], Work]]]


@dataclass
class _Open:
    result: Any
    end: Ending
    nested: int = 0


class CellWrapper:
    """`beginnings` has, for each magic, whether a line is one to wrap, and what prepares its work."""

    has_side_effects = True
    """Keeps IPython from calling this to see whether input is complete."""

    def __init__(self, shell: Any, attribute: str, beginnings: Beginnings) -> None:
        self._shell, self._attribute, self._beginnings = shell, attribute, beginnings
        self._open: list[_Open] = []
        shell.input_transformers_cleanup.append(self)
        shell.events.register("pre_execute", self._before_cell)
        shell.events.register("post_execute", self._after_cell)

    def close(self) -> None:
        while self._open:
            self._open.pop().end(None)
        self._shell.input_transformers_cleanup.remove(self)
        self._shell.events.unregister("pre_execute", self._before_cell)
        self._shell.events.unregister("post_execute", self._after_cell)

    def __call__(self, lines: list[str]) -> list[str]:
        comments = lines[: _count_comments(lines)]
        found = _MAGIC_LINE.fullmatch(lines[len(comments)]) if lines[len(comments) :] else None
        if not found or found[1] not in (*self._beginnings, "gpufit"):
            return lines
        lines = lines[len(comments) :]  # IPython knows a cell magic only on the first line.
        if found[1] not in self._beginnings or not self._beginnings[found[1]][0](found[2] or ""):
            return [lines[0].lstrip(), *lines[1:]]
        body = textwrap.dedent("".join(lines[1:])).splitlines(keepends=True) if _is_indented(lines[1:]) else lines[1:]
        blanks = next((count for count, line in enumerate(body) if line.strip()), 0)
        rest = body[blanks:]
        prompts = (inputtransformer2.classic_prompt, inputtransformer2.ipython_prompt)
        for clean_up in (*prompts, self, inputtransformer2.cell_magic):
            if rest:
                rest = clean_up(rest)
        return [
            *comments,
            f"get_ipython().{self._attribute}({'%%' + found[1]!r}, {found[2] or ''!r})\n",
            *body[:blanks],
            *rest,
        ]

    def begin(self, magic: str, line: str, frame: FrameType) -> None:
        result = self._shell.displayhook.exec_result
        lines = tuple(result.info.raw_cell.splitlines()) if result else ()
        shown_at = next(
            (number for number, text in enumerate(lines, 1) if text.lstrip().startswith(magic)), frame.f_lineno
        )
        cell = RunningCell(frame.f_code.co_filename, lines, shown_at - frame.f_lineno, result, frame)
        start, end = self._beginnings[magic[2:]][1](line, cell)
        self._open.append(_Open(result, end))
        start()

    def _before_cell(self) -> None:
        for opened in self._open:
            opened.nested += 1

    def _after_cell(self) -> None:
        """The cell may run other cells, whose events come first."""
        for opened in self._open:
            opened.nested -= 1
        while self._open and (self._open[-1].nested < 0 or self._open[-1].result is self._shell.last_execution_result):
            ended = self._open[-1]
            try:
                ended.end(ended.result and (ended.result.error_in_exec or ended.result.error_before_exec))
            finally:
                self._open.pop()


def lines_as_shown(shell: Any, magic_line: str, body: str) -> tuple[str, ...]:
    """Those of a cell that IPython has handed to a magic, with the comments above it."""
    running = shell.displayhook.exec_result
    raw = running.info.raw_cell.splitlines() if running else []
    above = raw[: _count_comments(raw)]
    is_this_cell = "".join(raw[len(above) :][:1]).split() == magic_line.split()
    return (*(above if is_this_cell else ()), magic_line.strip(), *body.splitlines())


def _count_comments(lines: list[str]) -> int:
    return next((count for count, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), len(lines))


def _is_indented(lines: list[str]) -> bool:
    return next((line[0] in " \t" for line in lines if line.strip()), False)
