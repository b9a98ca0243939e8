"""Set arguments of the call that made an object. One from an earlier cell may hold work, so it is never made again."""

import ast
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.program import Patch, Statement, all_calls
from gpumagic.fixes.edits import Editor
from gpumagic.record.changes import Edit
from gpumagic.record.names import reads
from gpumagic.record.units import listing, quoted

Values = Mapping[str, str]
"""Code for each argument."""
_SYNONYMS = {"dtype": "torch_dtype", "torch_dtype": "dtype"}


@dataclass(frozen=True)
class Maker:
    """How to find the call that made an object."""

    callees: tuple[str, ...]
    """The names of its class or function. The first is the library's."""
    variables: tuple[str, ...] = ()
    """The user's names for the object, and then for the one that contains it."""
    positions: tuple[str, ...] = ()
    """The parameters that may be given without their names."""
    method: str = ""
    """The user's method that may make it, such as `train_dataloader`."""


@dataclass(frozen=True)
class _Found:
    statement: Statement
    call: ast.Call
    maker: Maker
    values: Values


def set_arguments(evidence: Evidence, *wanted: tuple[Maker, Values]) -> list[Edit | None]:
    """With None for what cannot be written."""
    found = [each for maker, values in wanted if (each := _find(evidence, maker, values))]
    if len(found) < len(wanted):
        return [None]
    statements = {id(occurrence.statement): occurrence.statement for occurrence in found}
    return [
        _in_place(evidence, [occurrence for occurrence in found if occurrence.statement is one])
        for one in statements.values()
    ]


def in_words(maker: Maker, values: Mapping[str, object]) -> str:
    """For where no edit could be written."""
    return f"Pass {listing([f'`{name}={value}`' for name, value in values.items()])} to `{maker.callees[0]}`."


def _calls(statements: list[Statement], maker: Maker) -> Iterator[tuple[Statement, ast.Call]]:
    endings = tuple(f".{callee}" for callee in maker.callees)
    for statement in statements:
        for call in all_calls(statement.node):
            if f".{ast.unparse(call.func)}".endswith(endings):
                yield statement, call


def _find(evidence: Evidence, maker: Maker, values: Values) -> _Found | None:
    if (found := _making_call(evidence, maker)) is None:
        return None
    written = {keyword.arg for keyword in found[1].keywords}
    spelt = {_SYNONYMS[name] if _SYNONYMS.get(name, "") in written else name: code for name, code in values.items()}
    return _Found(*found, maker, spelt)


def _making_call(evidence: Evidence, maker: Maker) -> tuple[Statement, ast.Call] | None:
    for name in maker.variables:
        here = evidence.program.assigning(name)
        # `model = model.cuda()` only passes the object on.
        makers = [statement for statement in here if name not in reads(statement.node) or [*_calls([statement], maker)]]
        makers = [
            statement for statement in makers if getattr(getattr(statement.node, "value", None), "value", 0) is not None
        ]
        if len(calls := list(_calls(makers[-1:], maker))) == 1:
            return calls[0]
    ran = list(_calls(evidence.program.simple, maker))
    inside = [pair for pair in ran if pair[0].function and pair[0].function.name == maker.method]
    unnamed = [pair for pair in ran if pair[0].function or getattr(pair[0].node, "value", None) is not pair[1]]
    calls = inside or (unnamed if maker.variables else ran)
    return calls[0] if len(calls) == 1 else None


def _in_place(evidence: Evidence, found: list[_Found]) -> Edit | None:
    """One sentence names each call's new arguments, and not the whole statement."""
    statement = found[0].statement
    if (edit := Editor(evidence).replace(statement, _rewritten(statement, found), keeps_lines=True)) is None:
        return None
    parts = []
    for occurrence in found:
        given = [f"{name}={value}" for name, value in occurrence.values.items()]
        parts.append((given, f"`{statement.code(occurrence.call.func)}` on {statement.place(occurrence.call.lineno)}"))
    rest = "".join(f", and {quoted(given)} to {place}" for given, place in parts[1:])
    return dataclasses.replace(edit, form="pass", code="\n".join(parts[0][0]), place=parts[0][1] + rest)


def _rewritten(statement: Statement, found: list[_Found]) -> str | None:
    """The statement with its own line breaks and comments, less its indentation."""
    patches: list[Patch] = []
    for occurrence in found:
        if (own := _patches(occurrence)) is None:
            return None
        patches += own
    first, *rest = statement.spliced(patches).split("\n")
    indent = _indent_of(statement, statement.node.lineno)
    return "\n".join([first, *(line.removeprefix(indent) for line in rest)])


def _indent_of(statement: Statement, number: int) -> str:
    line = statement.text.split("\n")[number - 1]
    return line[: len(line) - len(line.lstrip())]


def _patches(found: _Found) -> list[Patch] | None:
    call, span, patches, new = found.call, found.statement.span, [], []
    if any(isinstance(node, ast.Starred) for node in call.args):
        return None
    given = dict(zip(found.maker.positions, call.args, strict=False))
    given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    for name, value in found.values.items():
        if name in given:
            patches.append((*span(given[name]), value))
        else:
            new.append(f"{name}={value}")
    spread = [keyword.value for keyword in call.keywords if keyword.arg is None]
    written: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    last = max(written, key=span, default=None)
    if new and spread:  # The mapping may have these keys already.
        patches.append((*span(spread[-1]), f"dict({found.statement.code(spread[-1])}, {', '.join(new)})"))
    elif new and last:
        indent = _indent_of(found.statement, last.lineno)
        gap = f"\n{indent}" if len(indent) == last.col_offset else " "
        patches.append((span(last)[1], span(last)[1], "".join(f",{gap}{argument}" for argument in new)))
    elif new:
        patches.append((span(call)[1] - 1, span(call)[1] - 1, ", ".join(new)))
    return patches
