"""Carry changes out, on a copy of the cell. An edit to an earlier cell's function becomes a new definition of it."""

import ast
import dataclasses
import difflib
import itertools
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from gpumagic.record.cell_syntax import parse
from gpumagic.record.changes import Change, Edit
from gpumagic.record.report import CellText
from gpumagic.record.trace import SourceFile

_OWN_MAGICS = re.compile(r"\s*%%(gpumem|gpufit)\b")
RELEASES = re.compile(r"(\w+ = )+None|%gpufree\b.*|import (gc|gpumagic|torch|peft|transformers)")
"""The lines with which a fixed cell begins."""
IMPORTED = ("gc", "gpumagic", "torch", "peft", "transformers")


@dataclass(frozen=True)
class Patched:
    lines: tuple[str, ...]
    """The cell, without the magic that measured it."""
    files: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The new text of each of the user's files that has to change."""
    arguments: tuple[str, ...] = ()
    """Options to add to a script's command line, each with its value."""

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(word for option in self.arguments for word in option.split())

    @property
    def source(self) -> str:
        return "\n".join(self.lines)

    def has(self, line: str) -> bool:
        return any(line in lines for lines in (self.lines, *self.files.values()))

    def without(self, statements: Collection[str]) -> "Patched":
        def others(lines: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(line for line in lines if line.strip() not in statements)

        return Patched(others(self.lines), {file: others(lines) for file, lines in self.files.items()}, self.arguments)


def patched(
    cell: CellText,
    edits: Sequence[Edit],
    read: Callable[[str], SourceFile],
    defined: Collection[str] = (),
    files: dict[str, tuple[str, ...]] | None = None,
) -> Patched | None:
    """None if an edit cannot be carried out. `defined` has the names that need no import."""
    files, definitions = dict(files or {}), []
    last = cell.first + len(cell.lines)
    own = [edit for edit in edits if edit.file == cell.file and cell.first <= edit.first <= last]
    for file in dict.fromkeys(edit.file for edit in edits if edit not in own):
        source = read(file)
        theirs = [edit for edit in edits if edit.file == file and edit not in own]
        if source.cell is None and not file.startswith("<"):
            files[file] = _with_imports(applied(files.get(file, source.lines), theirs), theirs)
        elif (found := _redefinitions(source.lines, theirs)) is None:
            return None
        else:
            definitions += found
    lines = _body(applied(cell.lines, own, cell.first))
    magics = next((at for at, line in enumerate(lines) if not line.startswith("%%")), 0)
    imports = _imports((edit for edit in edits if edit.file not in files), defined)
    imports = [line for line in imports if line not in lines[magics : magics + len(IMPORTED)]]
    first = next((at for at, line in enumerate(lines) if at >= magics and not RELEASES.fullmatch(line)), len(lines))
    return Patched((*lines[:magics], *imports, *lines[magics:first], *definitions, *lines[first:]), files)


def edits_of(change: Change) -> Sequence[Edit]:
    return with_warning(change) if change.cost == "numbers" else change.edits


def with_warning(change: Change) -> tuple[Edit, ...]:
    """Its edits, with a comment above the first, so that the cell itself says that the numbers have changed."""
    first, *rest = change.edits
    indent = first.text[: len(first.text) - len(first.text.lstrip(" \t"))]
    words = " ".join(f"Changes the numbers. {change.reason}".replace("`", "").split())
    comment = textwrap.fill(words, 110, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ")
    return dataclasses.replace(first, text=f"{comment}\n{first.text}"), *rest


def _with_imports(lines: list[str], edits: Sequence[Edit]) -> tuple[str, ...]:
    """In a file they follow the last import above the edits. A script may set variables for PyTorch before it."""
    first_edit = min(edit.first for edit in edits)
    above = [node for node in parse(lines)[1].body if (node.end_lineno or 0) < first_edit]
    imports = [node for node in above if isinstance(node, ast.Import | ast.ImportFrom)]
    aliases = [alias for node in imports if isinstance(node, ast.Import) for alias in node.names]
    known = {alias.asname or alias.name.partition(".")[0] for alias in aliases}
    docstring = [node for node in above[:1] if isinstance(node, ast.Expr)]
    comments = len(list(itertools.takewhile(lambda line: line.startswith("#"), lines[: first_edit - 1])))
    at = max((node.end_lineno or 0 for node in (*docstring, *imports)), default=comments)
    return (*lines[:at], *_imports(edits, known), *lines[at:])


def _imports(edits: Iterable[Edit], defined: Collection[str]) -> list[str]:
    new = "\n".join(edit.text if edit.form == "pass" else edit.code for edit in edits)
    return [f"import {name}" for name in IMPORTED if re.search(rf"(?<![\w.]){name}\.", new) and name not in defined]


def applied(lines: Sequence[str], edits: Iterable[Edit], first: int = 1) -> list[str]:
    result = list(lines)
    for edit in sorted(dict.fromkeys(edits), key=lambda edit: (edit.first, edit.last), reverse=True):
        result[edit.first - first : edit.last - first + 1] = edit.text.split("\n")
    return result


def overlap(edits: Iterable[Edit], others: Iterable[Edit]) -> bool:
    pairs = itertools.product(edits, others)
    return any(one.file == other.file and one.first <= other.last and other.first <= one.last for one, other in pairs)


def difference(before: Sequence[str], edit: Edit, first: int = 1) -> list[str]:
    """The lines that go, and those that come, each with its sign."""
    old = before[edit.first - first : edit.last - first + 1]
    lines = [line for line in difflib.ndiff(list(old), edit.text.split("\n")) if line[0] in "+-"]
    lines.sort(key=lambda line: line[0] == "+")
    texts = textwrap.dedent("\n".join(line[2:] for line in lines)).split("\n")
    return [f"{line[0]} {text}" for line, text in zip(lines, texts, strict=False)]


def _body(lines: list[str]) -> list[str]:
    lines = [line for line in lines if not _OWN_MAGICS.match(line)]
    while lines and not lines[0].strip():
        del lines[0]
    if lines and re.match(r"\s*with .*\bmeasure\(.*:\s*(#.*)?$", lines[0]):
        del lines[0]
    is_indented = bool(lines) and lines[0][:1].isspace()
    return textwrap.dedent("\n".join(lines)).split("\n") if is_indented else lines


def _redefinitions(lines: Sequence[str], edits: list[Edit]) -> list[str] | None:
    tree, found = parse(lines)[1], []
    called = {id(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    passed = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and id(node) not in called}
    functions = [(None, node) for node in tree.body if isinstance(node, ast.FunctionDef)]
    classes = (node for node in tree.body if isinstance(node, ast.ClassDef))
    methods = [(kind.name, node) for kind in classes for node in kind.body if isinstance(node, ast.FunctionDef)]
    for owner, node in (*functions, *methods):
        first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        last = node.end_lineno or node.lineno
        inside = [edit for edit in edits if node.lineno < edit.first <= last + (edit.last < edit.first)]
        edits = [edit for edit in edits if edit not in inside]
        if inside:
            text = textwrap.dedent("\n".join(applied(lines[first - 1 : last], inside, first)))
            if owner:
                text = _as_method(owner, node, text)
            elif node.name in passed and not node.decorator_list:
                text = _as_callback(node, text)
            found += [*text.split("\n"), ""]
    return None if edits else found


def _as_callback(node: ast.FunctionDef, text: str) -> str:
    """A hook that is registered already would not see a new function of the same name."""
    text = re.sub(rf"\bdef {node.name}\b", f"def fixed_{node.name}", text, count=1)
    return f"{text}\n\n{node.name}.__code__ = fixed_{node.name}.__code__"


def _as_method(owner: str, node: ast.FunctionDef, text: str) -> str:
    """It is set on the class that exists, so that objects which were made earlier get it too."""
    name = f"{owner}_{node.name.strip('_')}"
    text = re.sub(rf"\bdef {node.name}\b", f"def {name}", text, count=1)
    if node.args.args:
        text = text.replace("super()", f"super({owner}, {node.args.args[0].arg})")
    return f"{text}\n\n{owner}.{node.name} = {name}"
