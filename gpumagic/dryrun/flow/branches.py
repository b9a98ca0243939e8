"""Work out, without running a loop's body, which of its branches a round will take and what its variables will be."""

import ast
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch

from gpumagic.record.names import stored_names

_PURE = {"len": len, "int": int, "min": min, "max": max, "abs": abs, "bool": bool, "round": round}
_PLAIN = (int, float, bool, str, type(None))
UNKNOWN = object()


class _Assignment(NamedTuple):
    part: int
    names: Sequence[str]
    value: CodeType | None


class _Branch(NamedTuple):
    part: int
    names: Sequence[str]
    value: CodeType | None
    blocks: tuple[list[Any], list[Any]]


class Outlook(NamedTuple):
    branches: tuple[bool | None, ...] = ()
    values: Mapping[str, Any] = {}
    """Of the plain variables that could be worked out, at the end of the round."""
    parts: frozenset[int] = frozenset()
    """The tests and assignments that could be worked out."""


class Body:
    """Make it before the loop is rewritten. A part's id is that of its expression in the tree."""

    def __init__(self, loop: ast.For | ast.While) -> None:
        self._parts = _parts(loop.body)
        inside = [node for statement in loop.body for node in ast.walk(statement)]
        changed: list[ast.expr] = [node.target for node in inside if isinstance(node, ast.AugAssign)]
        changed += [node.targets[0] for node in inside if isinstance(node, ast.Assign) and _feeds_itself(node)]
        self.counters = sorted({node.id for node in changed if isinstance(node, ast.Name)})
        inner = (node for node in inside if isinstance(node, ast.For | ast.While))
        self.inner_counters = {name for node in inner for name in stored_names(node)} & set(self.counters)
        targets = [node for node in ast.walk(loop) if _is_target(node)]
        self.targets = {ast.unparse(node): _compiled(node) for node in targets}
        """The variables and attributes that a round sets."""
        self.lists = {id(node): _compiled(node) for node in map(list_added_to, inside) if node}
        exits = [node.test for node in loop.body if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Break)]
        self._exits = (
            [_read(test) & set(self.targets) for test in (loop.test, *exits)] if isinstance(loop, ast.While) else None
        )

    def will_end(self, outlook: Outlook) -> bool:
        """A `while` loop whose rounds are skipped ends only if it goes by counters that can be moved on."""
        return self._exits is None or any(
            names and names <= outlook.values.keys() & set(self.counters) for names in self._exits
        )

    def outlook(self, variables: Mapping[str, Any]) -> Outlook:
        values: dict[str, Any] = {}
        parts: set[int] = set()
        branches = tuple(_follow(self._parts, ChainMap(values, variables), parts))  # type: ignore[arg-type]
        return Outlook(
            branches, {name: value for name, value in values.items() if value is not UNKNOWN}, frozenset(parts)
        )


def list_added_to(node: ast.AST) -> ast.expr | None:
    called = node.func if isinstance(node, ast.Call) else None
    return called.value if isinstance(called, ast.Attribute) and called.attr in ("append", "extend") else None


def evaluated(code: CodeType | None, variables: Mapping[str, Any]) -> Any:
    if code is None:
        return UNKNOWN
    given = {name: variables[name] for name in code.co_names if name in variables}
    if any(value is UNKNOWN for value in given.values()):
        return UNKNOWN
    try:
        return eval(code, {"__builtins__": __builtins__}, given)
    except Exception:
        return UNKNOWN


def _is_target(node: ast.AST) -> bool:
    return isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store)


def _read(node: ast.expr) -> set[str]:
    return {ast.unparse(inner) for inner in ast.walk(node) if isinstance(inner, ast.Name | ast.Attribute)}


def _feeds_itself(node: ast.Assign) -> bool:
    return isinstance(node.value, ast.BinOp) and ast.unparse(node.targets[0]) == ast.unparse(node.value.left)


def _compiled(value: ast.AST) -> CodeType | None:
    """None if evaluating it might do something."""
    calls = (node for node in ast.walk(value) if isinstance(node, ast.Call | ast.NamedExpr | ast.Await | ast.Yield))
    if any(getattr(getattr(node, "func", None), "id", "") not in _PURE for node in calls):
        return None
    return compile(ast.unparse(value), "<ahead>", "eval")


def _parts(block: Sequence[ast.stmt]) -> list[Any]:
    found: list[Any] = []
    for node in block:
        if isinstance(node, ast.If):
            blocks = (_parts(node.body), _parts(node.orelse))
            found.append(_Branch(id(node.test), stored_names(node), _compiled(node.test), blocks))
        elif isinstance(node, ast.With | ast.Try):
            found += _parts(node.body)
        elif isinstance(node, ast.For | ast.While):
            found.append(_Assignment(0, stored_names(node), None))
        else:
            tests = (inner.test for inner in ast.walk(node) if isinstance(inner, ast.IfExp))
            found += [_Branch(id(test), (), _compiled(test), ([], [])) for test in tests]
            found.append(_assignment(node))
    return found


def _assignment(node: ast.stmt) -> _Assignment:
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        return _Assignment(id(node.value), (node.target.id,), _compiled(ast.BinOp(node.target, node.op, node.value)))
    if isinstance(node, ast.Assign) and all(isinstance(target, ast.Name) for target in node.targets):
        return _Assignment(id(node.value), stored_names(node), _compiled(node.value))
    return _Assignment(0, stored_names(node), None)


def _follow(parts: list[Any], variables: ChainMap[str, Any], known: set[int]) -> Iterator[bool | None]:
    for part in parts:
        value = _plain_value(part.value, variables)
        if value is not UNKNOWN:
            known.add(part.part)
        if isinstance(part, _Assignment) or value is UNKNOWN:
            variables.update(dict.fromkeys(part.names, value))
        if isinstance(part, _Branch):
            yield None if value is UNKNOWN else bool(value)
            if value is not UNKNOWN:
                yield from _follow(part.blocks[not value], variables, known)


class _TouchesTensor(Exception):
    pass


class _NoTensors(torch.overrides.TorchFunctionMode):
    """Looking ahead must allocate nothing and guess nothing, wherever the expression finds a tensor."""

    def __torch_function__(self, *_: Any, **__: Any) -> Any:
        raise _TouchesTensor


def _plain_value(code: CodeType | None, variables: Mapping[str, Any]) -> Any:
    if code is None:
        return UNKNOWN
    with _NoTensors():
        value = evaluated(code, variables)
    if type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0:
        value = value.item()
    return value if type(value) in _PLAIN else UNKNOWN
