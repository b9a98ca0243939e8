"""Write edits to the user's statements, and put commands where they work."""

import ast
import itertools
import re
import textwrap
from collections.abc import Sequence
from functools import cached_property

from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.program import Statement
from gpumagic.record.cell_syntax import parse
from gpumagic.record.census import is_inside, root_of
from gpumagic.record.changes import Edit, Form
from gpumagic.record.names import binds, parameter_names, reads
from gpumagic.record.trace import NO_MODULE, Line

_INDENT = "    "


class Editor:
    """Each method gives None where the edit cannot be written."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._trace = evidence, evidence.trace
        source = self._trace.sources.get(self._trace.cell.file)
        is_cell = self._trace.cell.first == 1 or bool(source and source.cell is not None)
        self.has_magics = is_cell and not self._trace.cell.is_script

    def replace(self, statement: Statement, code: str | None, keeps_lines: bool = False) -> Edit | None:
        """With `keeps_lines`, the line breaks in `code` are all inside its brackets."""
        if code is None:
            return None
        before, indent, after = self._around(statement)
        if "\n" in code and not keeps_lines and (before.strip() or _has_code(after)):
            return None
        text = before + textwrap.indent(code, indent).lstrip() + after
        # Its sentence names the whole line, so it must give all that the line does.
        shown = text.strip() if before.strip() or _has_code(after) else code
        return self._edit(statement, statement.node.lineno, statement.last_line, text, "replace", shown)

    def insert(self, statement: Statement, code: str, side: Form = "after") -> Edit | None:
        before, indent, after = self._around(statement)
        line = statement.last_line + 1 if side != "before" else statement.node.lineno
        place = statement.place(line - (side != "before"))
        if not before.strip() and not _has_code(after):
            return Edit(statement.source.file, line, line - 1, textwrap.indent(code, indent), side, code, place)
        if "%" in code or "\n" in code or not statement.is_simple:
            return None
        own = statement.code(statement.node)
        return self.replace(statement, f"{code}; {own}" if side == "before" else f"{own}; {code}")

    def wrap(self, statement: Statement, header: str) -> Edit | None:
        before, indent, after = self._around(statement)
        if before.strip() or _has_code(after):
            return None
        strings = (node for node in ast.walk(statement.node) if isinstance(node, ast.Constant | ast.JoinedStr))
        inside = {line for node in strings for line in range(node.lineno + 1, (node.end_lineno or 0) + 1)}
        numbers, lines = range(statement.node.lineno, statement.last_line + 1), self._lines(statement)
        unit = "\t" if "\t" in indent else _INDENT
        body = [lines[n - 1] if n in inside or not lines[n - 1].strip() else unit + lines[n - 1] for n in numbers]
        return self._edit(statement, numbers[0], numbers[-1], "\n".join([indent + header, *body]), "wrap", header)

    def remove(self, statement: Statement) -> Edit | None:
        """A `with` statement leaves its body."""
        before, indent, after = self._around(statement)
        first, body = statement.node.lineno, getattr(statement.node, "body", [])
        if isinstance(statement.node, ast.With) and body[0].lineno > first and not before.strip():
            lines = self._lines(statement)[first : statement.last_line]
            text = textwrap.indent(textwrap.dedent("\n".join(lines)), indent)
            return Edit(statement.source.file, first, statement.last_line, text, "remove", "", statement.place(first))
        if before.strip() or _has_code(after):
            return self.replace(statement, "pass")
        return self._edit(statement, first, statement.last_line, f"{before}pass{after}", "remove", "")

    def at_top(self, code: str) -> Edit:
        cell = self._trace.cell
        own = [statement for statement in self._evidence.program.statements if statement.in_cell]
        if self._is_whole_script and (imports := self._opening_imports(own)):
            line = imports[-1].last_line
            return Edit(cell.file, line + 1, line, code, "command", code, imports[-1].place(line))
        is_block = bool(own) and not self._is_whole_cell() and isinstance(own[0].node, ast.With)
        magics = next(
            (at for at, line in enumerate(cell.lines) if line.strip() and not line.lstrip().startswith("%%")), 0
        )
        line = own[1].node.lineno if is_block else cell.first + magics
        indent = re.match(r"\s*", cell.lines[line - cell.first] if cell.lines else "")
        return Edit(cell.file, line, line - 1, textwrap.indent(code, indent[0] if indent else ""), "command", code, "")

    @property
    def _is_whole_script(self) -> bool:
        """A function that is simulated counts as a script too, since it can have no magics."""
        cell, source = self._trace.cell, self._trace.sources.get(self._trace.cell.file)
        return cell.is_script and cell.first == 1 and source is not None and source.cell is None

    def _opening_imports(self, statements: list[Statement]) -> list[Statement]:
        outermost = (statement for statement in statements if not statement.parents)
        opening = itertools.takewhile(
            lambda statement: statement.is_simple or isinstance(statement.node, ast.Try), outermost
        )
        return [statement for statement in opening if isinstance(statement.node, ast.Import | ast.ImportFrom)]

    def free(self, *names: str) -> str:
        return " ".join(["%gpufree -q", *names]) if self.has_magics else f"gpumagic.free({', '.join(map(repr, names))})"

    def written(self, magic: str, *paths: str, **options: str | int) -> str:
        """A command for a sentence: the magic in a notebook, and the function in a script."""
        return f"`{(_as_magic if self.has_magics else _as_call)(magic, paths, options)}`"

    def before_use(self, path: str, code: str) -> Edit | None:
        """After the statement that builds what `path` leads to, or at the top if the cell does not build it."""
        if not root_of(path).isidentifier():
            return None
        builder = self._builders({root_of(path)})[0]
        return self.insert(builder, code, "command") if builder else self.at_top(code)

    def _builders(self, roots: set[str]) -> tuple[Statement | None, list[Statement]]:
        """The one after which the variables are ready, and all those of the cell itself."""
        # `model = fit(model)` assigns it too, but only after the work.
        builders = [statement for statement in self._evidence.program.simple if roots & binds(statement.node)]
        builders = [statement for statement in builders if not self._does_the_work(statement)]
        own = [statement for statement in builders if statement.in_cell and not statement.function]
        running = [each.function for place in self._working if (each := self._evidence.program.at(*place))]
        local = [statement for statement in builders if statement.function and statement.function in running]
        if own:
            candidates = own
        elif roots <= self._globals():
            candidates = local if roots & self._locals else []
        else:
            candidates = local or builders
        return self._last_before_the_call(candidates), own

    @cached_property
    def _working(self) -> set[Line]:
        """The lines on the way to a model's call."""
        return {place for call in self._trace.activity.calls if call.weight for place in call.stack}

    def _does_the_work(self, statement: Statement) -> bool:
        lines = range(statement.node.lineno, statement.last_line + 1)
        return any((statement.source.file, line) in self._working for line in lines)

    @cached_property
    def _results(self) -> set[str]:
        """The variables that get their model only when the work is done, as in `model = train()`."""
        outermost = (
            statement for statement in self._evidence.program.simple if statement.in_cell and not statement.function
        )
        return {
            name
            for statement in outermost
            if self._does_the_work(statement)
            for name in binds(statement.node) - reads(statement.node)
        }

    @cached_property
    def _locals(self) -> set[str]:
        """The names that models had only in a function. A global variable of such a name is another model."""
        models = [name for name in self._trace.activity.modules if name.parent == NO_MODULE or name.called_as]
        gone = {name.path for name in models if not name.called_as}
        return gone | {name.called_as for name in models if root_of(name.path) in self._results}

    def _during_the_work(self, path: str) -> str:
        """A model that a function returns has another name while that function trains it."""
        if root_of(path) in self._results:
            for name in self._trace.activity.modules:
                if name.called_as and (path == name.path or is_inside(path, name.path)):
                    return name.called_as + path.removeprefix(name.path)
        return path

    def _globals(self) -> set[str]:
        if self._is_whole_script:  # Its holders include the variables of its `main`.
            return binds(parse(self._trace.cell.lines)[1])
        holders = {name for holding in self._evidence.census.holdings for name in (holding.root, *holding.aliases)}
        # A module without weights, such as a loss, holds nothing.
        return holders | {
            name for statement in self._evidence.earlier if not statement.function for name in binds(statement.node)
        }

    def _first_user(self, roots: set[str]) -> Statement | None:
        """In the function that has these as its parameters, the outermost statement on the way to a model's call."""
        program = self._evidence.program
        places = (place for call in self._trace.activity.calls if call.weight for place in call.stack[::-1])
        for statement in filter(None, (program.at(*place) for place in dict.fromkeys(places))):
            function = statement.function
            if function and roots <= parameter_names(function.args):
                inside = (*statement.parents[statement.parents.index(function) + 1 :], statement.node)
                return program.of(inside[0])
        return None

    def command(self, magic: str, paths: list[str], **options: str | int) -> Edit | None:
        """Placed as by `before_use`."""
        paths = list(map(self._during_the_work, paths))
        roots = set(map(root_of, paths))
        if not roots or not all(map(str.isidentifier, roots)):
            return None
        builder, own = self._builders(roots)
        is_global = roots <= self._globals() - self._locals
        if not builder and not is_global and (user := self._first_user(roots)):
            return self.insert(user, _as_call(magic, paths, options), "before")
        is_magic = self.has_magics and not (builder and builder.function)
        code = _as_magic(f"{magic} -q", paths, options) if is_magic else _as_call(magic, paths, options)
        if not builder and self._is_whole_script and not roots <= self._globals():
            return None
        if "optimizer" in options:
            builder = self._last_before_the_call([*own, *self._evidence.program.assigning(str(options["optimizer"]))])
        return self.insert(builder, code, "command") if builder else self.at_top(code)

    def _last_before_the_call(self, statements: list[Statement]) -> Statement | None:
        """The call that needs the memory. A script may load its model again for a test at the end."""
        device = self._evidence.short_device
        critical = self._evidence.call_at(device) if device else None
        calls = [critical] if critical else self._trace.activity.calls
        called = {place for call in calls if call.weight for place in call.stack}
        ran = {site.source_line for site in self._trace.activity.sites}
        executed = [
            statement for statement in statements if (statement.source.file, statement.node.lineno) in ran
        ] or statements
        earlier = [
            statement
            for statement in executed
            if any(file == statement.source.file and line > statement.last_line for file, line in called)
        ]
        return max(earlier or executed[:1], key=lambda statement: statement.node.lineno, default=None)

    def _is_whole_cell(self) -> bool:
        lines = self._trace.cell.lines
        return not lines or "measure(" not in lines[0]

    def _lines(self, statement: Statement) -> list[str]:
        return list(self._trace.sources[statement.source.file].lines)

    def _around(self, statement: Statement) -> tuple[str, str, str]:
        """What comes before it on its first line, that line's indentation, and what follows it on its last."""
        node, lines, parsed = statement.node, self._lines(statement), statement.text.split("\n")
        first, last = lines[node.lineno - 1], lines[statement.last_line - 1]
        indent = first[: len(first) - len(first.lstrip())]
        if parsed[node.lineno - 1].strip() != first.strip():  # A magic, which was parsed as `pass`.
            return indent, indent, ""
        shift = len(first) - len(parsed[node.lineno - 1])
        end = (node.end_col_offset or 0) + len(last) - len(parsed[statement.last_line - 1])
        return first.encode()[: node.col_offset + shift].decode(), indent, last.encode()[end:].decode()

    def _edit(self, statement: Statement, first: int, last: int, text: str, form: Form, code: str) -> Edit:
        return Edit(statement.source.file, first, last, text, form, code, statement.place())


def _as_magic(magic: str, paths: Sequence[str], options: dict[str, str | int]) -> str:
    flags = (f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}") for name, value in options.items())
    return " ".join([magic, *paths, *flags])


def _as_call(magic: str, paths: Sequence[str], options: dict[str, str | int]) -> str:
    settings = (f"{name}={value if name == 'optimizer' else repr(value)}" for name, value in options.items())
    return f"gpumagic.{magic.removeprefix('%').removeprefix('gpu')}({', '.join([*map(repr, paths), *settings])})"


def _has_code(text: str) -> bool:
    return bool(text.partition("#")[0].strip(" ;\t"))
