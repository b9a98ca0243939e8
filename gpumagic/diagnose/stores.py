"""The statements that store a value under a name."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gpumagic.diagnose.program import Statement, calls_in, receiver_of
from gpumagic.record.census import FIGURES, as_typed

_ADD_TO_A_CONTAINER = ("append", "appendleft", "extend", "add", "insert", "put", "put_nowait", "update", "setdefault")
_ADD_TO_A_TENSOR = ("copy_", "add_", "sub_", "mul_", "lerp_")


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
    simple = [statement for statement in statements if statement.is_simple]
    if path == FIGURES:
        found = [
            statement
            for statement in simple
            if calls_in(statement.node, "figure", "subplots") and (statement.loops or statement.function)
        ]
    else:
        names = re.findall(r"(?:^|\.)([A-Za-z_]\w*)", re.sub(r"\[[^\]]*\]", "", typed))[-1:]
        keepers = [
            keeper for name in names for statement in simple for keeper in stores_in(statement, name) if keeper.repeats
        ]
        exact = [keeper for keeper in keepers if keeper.target.replace('"', "'").startswith(typed)]
        found = [keeper.statement for keeper in exact or keepers]
    return found[0] if len({statement.source for statement in found}) == 1 else None


def _last_name(node: ast.expr) -> str | None:
    while isinstance(node, ast.Subscript | ast.Call):
        node = node.value if isinstance(node, ast.Subscript) else getattr(node.func, "value", ast.Constant(None))
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else None


def _mentions(node: ast.expr, name: str) -> bool:
    return any(getattr(inner, "id", None) == name or getattr(inner, "attr", None) == name for inner in ast.walk(node))


def stores_in(statement: Statement, name: str) -> Iterator[Keeper]:
    node = statement.node
    if isinstance(node, ast.AugAssign) and _last_name(node.target) == name:
        yield Keeper(statement, (node.value,), ast.unparse(node.target))
    elif isinstance(node, ast.Assign):
        yield from filter(None, (_assigned(statement, target, node.value, name) for target in node.targets))
    for call in calls_in(node, *_ADD_TO_A_CONTAINER, *_ADD_TO_A_TENSOR):
        if call.args and _last_name(container := receiver_of(call)) == name:
            is_update = getattr(call.func, "attr", "") == "update"
            yield Keeper(statement, tuple(call.args if is_update else call.args[-1:]), ast.unparse(container))


def _assigned(statement: Statement, target: ast.expr, value: ast.expr, name: str) -> Keeper | None:
    if isinstance(target, ast.Subscript) and _last_name(target) == name:
        return Keeper(statement, (value,), ast.unparse(target))
    own = next((ast.unparse(part) for part in getattr(target, "elts", [target]) if _last_name(part) == name), None)
    if own and isinstance(value, ast.ListComp | ast.DictComp):
        entry = value.elt if isinstance(value, ast.ListComp) else value.value
        return Keeper(statement, (entry,), own, is_comprehension=True)
    if own and _mentions(value, name):
        is_model_input = isinstance(value, ast.Call) and not ast.unparse(value).startswith("torch.")
        return Keeper(statement, (value,), own, feeds_itself=is_model_input)
    return None
