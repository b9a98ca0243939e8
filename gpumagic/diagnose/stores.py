"""The statements that store a value under a name."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gpumagic.diagnose.program import Statement, calls_in
from gpumagic.record.census import FIGURES, as_typed

_ADDERS = (
    "append",
    "appendleft",
    "extend",
    "add",
    "insert",
    "put",
    "put_nowait",
    "update",
    "setdefault",
    "copy_",
    "add_",
    "sub_",
    "mul_",
    "lerp_",
)


@dataclass(frozen=True)
class Keeper:
    statement: Statement
    values: tuple[ast.expr, ...]
    """The expressions that are kept."""
    target: str = ""
    is_comprehension: bool = False
    feeds_itself: bool = False
    """Like `state = cell(x, state)`: the holder is an input of its own next value."""

    @property
    def repeats(self) -> bool:
        return bool(self.statement.loops or self.statement.function or self.is_comprehension)


def filled_at(statements: Iterable[Statement], path: str) -> Statement | None:
    """The statement that adds to a holder again and again, where only one is written so."""
    typed = as_typed(path)
    simple = [each for each in statements if each.is_simple]
    if path == FIGURES:
        found = [each for each in simple if calls_in(each.node, "figure", "subplots") and (each.loops or each.function)]
    else:
        names = re.findall(r"(?:^|\.)([A-Za-z_]\w*)", re.sub(r"\[[^\]]*\]", "", typed))[-1:]
        keepers = [
            keeper for name in names for statement in simple for keeper in stores_in(statement, name) if keeper.repeats
        ]
        exact = [keeper for keeper in keepers if keeper.target.replace('"', "'").startswith(typed)]
        found = [keeper.statement for keeper in exact or keepers]
    return found[0] if len({each.source for each in found}) == 1 else None


def _last_name(node: ast.expr) -> str | None:
    while isinstance(node, ast.Subscript | ast.Call):
        node = node.value if isinstance(node, ast.Subscript) else getattr(node.func, "value", ast.Constant(None))
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else None


def _mentions(node: ast.expr, name: str) -> bool:
    return any(getattr(each, "id", None) == name or getattr(each, "attr", None) == name for each in ast.walk(node))


def stores_in(statement: Statement, name: str) -> Iterator[Keeper]:
    node = statement.node
    if isinstance(node, ast.AugAssign) and _last_name(node.target) == name:
        yield Keeper(statement, (node.value,), ast.unparse(node.target))
    elif isinstance(node, ast.Assign):
        for target in node.targets:
            if isinstance(target, ast.Subscript) and _last_name(target) == name:
                yield Keeper(statement, (node.value,), ast.unparse(target))
            elif own := [ast.unparse(each) for each in getattr(target, "elts", [target]) if _last_name(each) == name]:
                if isinstance(node.value, ast.ListComp | ast.DictComp):
                    yield Keeper(
                        statement,
                        (node.value.elt if isinstance(node.value, ast.ListComp) else node.value.value,),
                        own[0],
                        True,
                    )
                elif _mentions(node.value, name):
                    is_model_input = isinstance(node.value, ast.Call) and not ast.unparse(node.value).startswith(
                        "torch."
                    )
                    yield Keeper(statement, (node.value,), own[0], feeds_itself=is_model_input)
    for call in calls_in(node, *_ADDERS):
        if call.args and isinstance(call.func, ast.Attribute) and _last_name(call.func.value) == name:
            yield Keeper(
                statement,
                tuple(call.args if call.func.attr == "update" else call.args[-1:]),
                ast.unparse(call.func.value),
            )
