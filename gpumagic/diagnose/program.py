"""The user's source as syntax, so that a fix can be written with their own names and lines."""

import ast
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import PureWindowsPath

import asttokens

from gpumagic.diagnose.shares import line_in, source_at
from gpumagic.record.cell_syntax import parse
from gpumagic.record.names import names_in, parameter_names, stored_names
from gpumagic.record.report import Source
from gpumagic.record.trace import Site, SourceFile, Trace

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_line_numbers = lru_cache(16)(asttokens.LineNumbers)
Patch = tuple[int, int, str]
"""A span of a text, and what takes its place."""


@dataclass(frozen=True)
class Statement:
    node: ast.stmt
    parents: tuple[ast.stmt, ...]
    source: Source
    in_cell: bool
    text: str
    """The whole file's, as parsed."""

    @property
    def last_line(self) -> int:
        return self.node.end_lineno or self.node.lineno

    @property
    def is_simple(self) -> bool:
        return not hasattr(self.node, "body") and not isinstance(self.node, ast.Match)

    @property
    def function(self) -> ast.FunctionDef | None:
        """The innermost that it is in."""
        return next((node for node in self.parents[::-1] if isinstance(node, ast.FunctionDef)), None)

    @property
    def loops(self) -> Sequence[ast.stmt]:
        """Those around it in its own function, outermost first."""
        inside = itertools.takewhile(lambda parent: not isinstance(parent, _FUNCTIONS), reversed(self.parents))
        return [parent for parent in inside if isinstance(parent, _LOOPS)][::-1]

    def place(self, line: int | None = None, last: int | None = None) -> str:
        """'line 4', with the cell or file where that is not the measured one."""
        first, last = line or self.node.lineno, last or line or self.last_line
        return (f"lines {first}-{last}" if last > first else f"line {first}") + elsewhere(self.source, self.in_cell)

    def code(self, node: ast.AST) -> str:
        """As the user wrote it, if that is one line."""
        written = ast.get_source_segment(self.text, node) or ""
        return written if written and "\n" not in written else ast.unparse(node)

    def span(self, node: ast.expr | ast.stmt | ast.keyword) -> tuple[int, int]:
        """Where it starts and ends in `text`."""
        lines, last, last_column = _line_numbers(self.text), node.end_lineno or 0, node.end_col_offset or 0
        start = lines.line_to_offset(node.lineno, lines.from_utf8_col(node.lineno, node.col_offset))
        return start, lines.line_to_offset(last, lines.from_utf8_col(last, last_column))

    def spliced(self, patches: Iterable[Patch], part: ast.expr | None = None) -> str:
        """The statement or a part of it, with its own line breaks and comments, and with other code in those spans."""
        first, last = self.span(part or self.node)
        inside = [(start - first, end - first, new) for start, end, new in patches]
        return str(asttokens.util.replace(self.text[first:last], inside))

    def rewritten(self, changes: dict[ast.expr, str], part: ast.expr | None = None) -> str:
        """The statement or a part of it on one line, with some of its expressions replaced."""
        code = self.spliced(((*self.span(node), new) for node, new in changes.items()), part)
        return ast.unparse(ast.parse(f"({code})" if part else code)) if "\n" in code else code

    def with_keyword(self, call: ast.Call, name: str, value: str) -> str:
        """The statement, with this argument of one of its calls set."""
        others = [*call.args, *(keyword for keyword in call.keywords if keyword.arg != name)]
        arguments = ", ".join([*map(self.code, others), f"{name}={value}"])
        return self.rewritten({call: f"{self.code(call.func)}({arguments})"})


def elsewhere(source: Source, in_cell: bool) -> str:
    if in_cell:
        return ""
    if source.cell is not None:
        return f" of cell {source.cell}"
    return f" of {PureWindowsPath(source.file).name}"  # It knows both kinds of slash.


class Program:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        cell = trace.cell
        self._cell_lines = range(cell.first, cell.first + len(cell.lines))

    @cached_property
    def statements(self) -> list[Statement]:
        """The measured cell's, then those of other cells and files that ran in the detailed window."""
        trace = self._trace
        ran = {(site.file, site.file_line) for site in (*trace.activity.sites, trace.error_site) if site}
        found = []
        for file, known in trace.sources.items():
            text, tree = parse(known.lines)
            for node, parents in _statements(tree.body, ()):
                in_cell = file == trace.cell.file and node.lineno in self._cell_lines
                lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                is_relevant = in_cell or any((file, line) in ran for line in lines) or _is_in(parents, file, ran)
                if is_relevant and (source := source_at(trace, file, node.lineno)):
                    found.append(Statement(node, parents, source, in_cell, text))
        return sorted(found, key=lambda statement: not statement.in_cell)

    @cached_property
    def simple(self) -> list[Statement]:
        return [statement for statement in self.statements if statement.is_simple]

    def at(self, file: str | None, line: int | None) -> Statement | None:
        """The simple statement that covers a line."""
        return self._by_line.get((file, line))

    def at_site(self, site: Site | None) -> Statement | None:
        return self.at(site.file, site.file_line) if site else None

    @cached_property
    def _by_line(self) -> dict[tuple[str | None, int | None], Statement]:
        lines = (
            (statement, line)
            for statement in self.simple[::-1]
            for line in range(statement.node.lineno, statement.last_line + 1)
        )
        return {(statement.source.file, line): statement for statement, line in lines}

    @cached_property
    def _by_name(self) -> dict[str, list[Statement]]:
        found: dict[str, list[Statement]] = {}
        for statement in self.statements:
            for name in names_in(_header(statement.node)):
                found.setdefault(name, []).append(statement)
        return found

    def of(self, node: ast.stmt) -> Statement:
        return next(statement for statement in self.statements if statement.node is node)

    def in_cell(self, line: int | None) -> Statement | None:
        return self.at(self._trace.cell.file, line)

    def assigning(self, name: str) -> list[Statement]:
        """The measured cell's."""
        return [statement for statement in self.simple if statement.in_cell and name in stored_names(statement.node)]

    def mentions(self, name: str) -> bool:
        return any(statement.in_cell or statement.is_simple for statement in self._by_name.get(name, ()))

    def is_assigned_before_use(self, name: str) -> bool:
        """Whether the cell gives a global variable a new value before anything can read the old one."""
        mentions = self._by_name.get(name, [])
        own = [statement for statement in mentions if statement.in_cell and not statement.function]
        if not own or not _only_assigns(_header(own[0].node), name):
            return False
        first = own[0]
        lines = {(statement.source.file, statement.node.lineno) for statement in mentions if statement.function}
        is_conditional = any(isinstance(node, ast.If | ast.Try | ast.Match) for node in first.parents)
        ran = {site.file_line for site in self._trace.activity.sites if site.source_line in lines}
        read_in = {statement.function for statement in mentions if statement.node.lineno in ran}
        return not is_conditional and not any(self._reads_global(node, name, first) for node in read_in if node)

    def _reads_global(self, function: ast.FunctionDef, name: str, before: Statement) -> bool:
        own = {*parameter_names(function), *stored_names(function)}
        lines = range(function.lineno, (function.end_lineno or 0) + 1)
        ran = (site.line for site in self._trace.activity.sites if site.file_line in lines and site.line)
        is_local = name in own and not any(isinstance(node, ast.Global) for node in ast.walk(function))
        return not is_local and any(line <= before.last_line and line not in lines for line in ran)

    def calls(self, method: str) -> Iterator[tuple[Statement, ast.Call]]:
        for statement in self.simple:
            yield from ((statement, call) for call in calls_in(statement.node, method))

    def place(self, line: int | None, source: Source | None) -> str:
        """'line 4', or 'line 9 of cell 2 (from line 4)'."""
        if source is None or (source.file == self._trace.cell.file and source.line in self._cell_lines):
            return f"line {source.line if source else line}" if source or line else ""
        return f"line {source.line}{elsewhere(source, False)}" + (f" (from line {line})" if line else "")


def statements_in(file: str, source: SourceFile) -> list[Statement]:
    """All of one file or cell, whether or not they ran."""
    text, tree = parse(source.lines)
    return [
        Statement(node, parents, line_in(file, source, node.lineno), False, text)
        for node, parents in _statements(tree.body, ())
    ]


def all_calls(node: ast.AST) -> list[ast.Call]:
    return [inner for inner in ast.walk(node) if isinstance(inner, ast.Call)]


def calls_in(node: ast.AST, *methods: str) -> list[ast.Call]:
    return [call for call in all_calls(node) if isinstance(call.func, ast.Attribute) and call.func.attr in methods]


def receiver_of(call: ast.Call) -> ast.expr:
    """What a method is called on."""
    return call.func.value if isinstance(call.func, ast.Attribute) else call.func


def sets_flag(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """Whose `requires_grad` a statement or call sets, and to what."""
    if isinstance(node, ast.Expr):
        node = node.value
    if isinstance(node, ast.Assign):
        target = node.targets[0]
    elif isinstance(node, ast.Call):
        target = node.func
    else:
        target = None
    if isinstance(node, ast.Assign) and isinstance(target, ast.Attribute) and target.attr == "requires_grad":
        return target.value, node.value
    if isinstance(node, ast.Call) and isinstance(target, ast.Attribute) and target.attr == "requires_grad_":
        return target.value, next(iter([*node.args, *(keyword.value for keyword in node.keywords)]), ast.Constant(True))
    return None


def _is_in(parents: tuple[ast.stmt, ...], file: str, ran: set[tuple[str | None, int]]) -> bool:
    """Whether a statement is in a function that ran, even if that failed before it got there."""
    functions = [node for node in parents if isinstance(node, ast.FunctionDef)]
    return any((file, node.lineno) in ran for function in functions[-1:] for node in function.body[:2])


def _header(node: ast.stmt) -> ast.AST:
    """A statement without the blocks inside it."""
    parts = [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.stmt | ast.ExceptHandler)]
    return ast.Tuple(parts) if hasattr(node, "body") else node  # type: ignore[arg-type]


def _only_assigns(node: ast.AST, name: str) -> bool:
    uses = (inner for inner in ast.walk(node) if isinstance(inner, ast.Name) and inner.id == name)
    return isinstance(node, ast.Assign | ast.AnnAssign) and all(isinstance(use.ctx, ast.Store) for use in uses)


def as_receiver(statement: Statement, node: ast.expr) -> str:
    """Code to which `.method()` can be appended."""
    code = statement.code(node)
    return code if isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call) else f"({code})"


def _statements(
    body: Sequence[ast.AST], parents: tuple[ast.stmt, ...]
) -> Iterator[tuple[ast.stmt, tuple[ast.stmt, ...]]]:
    for node in body:
        if isinstance(node, ast.stmt):
            yield node, parents
        if isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case):
            inside = (*parents, node) if isinstance(node, ast.stmt) else parents
            yield from _statements(list(ast.iter_child_nodes(node)), inside)
