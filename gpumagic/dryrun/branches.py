"""Work out, without running a loop's body, which of its branches a round will take and how its counters change."""

import ast
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

_PURE = {"len": len, "int": int, "min": min, "max": max, "abs": abs, "bool": bool, "round": round}
_SILENT = ("print", "write", "log", "info", "debug", "warning", "format", "item", "set_description", "set_postfix")
_PLAIN = (int, float, bool, str, type(None))
_UNKNOWN = object()


class _Assignment(NamedTuple):
    names: tuple[str, ...]
    value: CodeType | None


class _Branch(NamedTuple):
    test: CodeType | None
    blocks: tuple[list[Any], list[Any]]
    names: tuple[str, ...]


class Outlook(NamedTuple):
    branches: tuple[bool | None, ...]
    counters: dict[str, Any]
    """Their values at the end of the round."""


class Body:
    def __init__(self, loop: ast.For) -> None:
        self._parts = _parts(loop.body)
        changed = (each.target for each in _inside(loop.body) if isinstance(each, ast.AugAssign))
        repeated = (each.targets[0] for each in _inside(loop.body) if _feeds_itself(each))  # type: ignore[attr-defined]
        targets = [*changed, *repeated]
        self.counters = sorted({each.id for each in targets if isinstance(each, ast.Name)})
        own = set(_stored(loop.target))
        self.changing = {*own, *map(ast.unparse, targets)}
        """What differs from round to round."""
        inner = (each for each in _inside(loop.body) if isinstance(each, ast.For | ast.While))
        self.inner_counters = {name for each in inner for name in _stored(each)} & set(self.counters)
        tests = {id(name) for each in _inside(loop.body) if isinstance(each, ast.If) for name in ast.walk(each.test)}
        quiet = {id(name) for each in _inside(loop.body) if _is_silent(each) for name in ast.walk(each)}
        uses = (each for each in _inside(loop.body) if isinstance(each, ast.Name) and each.id in {*own, *self.counters})
        self.uses_its_number = any(id(each) not in tests | quiet and isinstance(each.ctx, ast.Load) for each in uses)

    def outlook(self, own: Mapping[str, Any], shared: Mapping[str, Any]) -> Outlook:
        values: dict[str, Any] = {}
        branches = tuple(_follow(self._parts, ChainMap(values, own, shared)))  # type: ignore[arg-type]
        return Outlook(
            branches, {name: values[name] for name in self.counters if type(values.get(name, ...)) in _PLAIN}
        )


def is_unforeseeable(branch: ast.If, body: Body | None) -> bool:
    """Whether it may be taken in some later round, and do real work, in a way that `Body` cannot follow."""
    if not any(isinstance(each, ast.Call) for each in _work(branch.body)):
        return False
    if body is None:  # In a function that a loop may call.
        return any(isinstance(each, ast.Mod) for each in ast.walk(branch.test))
    mentioned = {ast.unparse(each) for each in ast.walk(branch.test) if isinstance(each, ast.expr)} & body.changing
    is_followed = _compiled(branch.test) is not None and all(map(str.isidentifier, mentioned))
    return bool(mentioned) and not is_followed and not any(_is_about_a_tensor(each) for each in ast.walk(branch.test))


def depends_on(branch: ast.If, body: Body) -> bool:
    """For a branch of an inner loop, whether it may do real work only in a later round of this outer one."""
    mentioned = {ast.unparse(each) for each in ast.walk(branch.test) if isinstance(each, ast.expr)} & body.changing
    return bool(mentioned) and any(isinstance(each, ast.Call) for each in _work(branch.body))


def _is_about_a_tensor(node: ast.AST) -> bool:
    return getattr(node, "attr", getattr(node, "id", "")) in ("isinstance", "isnan", "is_cuda", "dim", "ndim", "dtype")


def _work(block: Sequence[ast.AST]) -> Iterator[ast.AST]:
    for node in block:
        if not isinstance(node, ast.Raise) and not _is_silent(node):
            yield node
            yield from _work(list(ast.iter_child_nodes(node)))


def _is_silent(node: ast.AST) -> bool:
    called = node.func if isinstance(node, ast.Call) else None
    return getattr(called, "attr", getattr(called, "id", "")) in _SILENT


def _inside(block: Sequence[ast.stmt]) -> Iterator[ast.AST]:
    return (each for statement in block for each in ast.walk(statement))


def _stored(node: ast.AST) -> tuple[str, ...]:
    return tuple(each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))


def _feeds_itself(node: ast.AST) -> bool:
    is_sum = isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp)
    return is_sum and ast.unparse(node.targets[0]) == ast.unparse(node.value.left)  # type: ignore[attr-defined]


def _compiled(value: ast.expr) -> CodeType | None:
    """None if evaluating it might do something."""
    calls = (each for each in ast.walk(value) if isinstance(each, ast.Call | ast.NamedExpr | ast.Await | ast.Yield))
    if any(getattr(getattr(each, "func", None), "id", "") not in _PURE for each in calls):
        return None
    return compile(ast.unparse(value), "<branch>", "eval")


def _parts(block: Sequence[ast.stmt]) -> list[Any]:
    found: list[Any] = []
    for node in block:
        if isinstance(node, ast.If):
            found.append(_Branch(_compiled(node.test), (_parts(node.body), _parts(node.orelse)), _stored(node)))
        elif isinstance(node, ast.With | ast.Try):
            found += _parts(node.body)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.append(_Assignment((node.target.id,), _compiled(ast.BinOp(node.target, node.op, node.value))))
        elif names := _stored(node):
            is_plain = isinstance(node, ast.Assign) and all(isinstance(each, ast.Name) for each in node.targets)
            found.append(_Assignment(names, _compiled(node.value) if is_plain else None))  # type: ignore[attr-defined]
    return found


def _follow(parts: list[Any], variables: ChainMap[str, Any]) -> Iterator[bool | None]:
    for part in parts:
        if isinstance(part, _Assignment):
            variables.update(dict.fromkeys(part.names, _value(part.value, variables)))
        elif (outcome := _value(part.test, variables)) is _UNKNOWN:
            variables.update(dict.fromkeys(part.names, _UNKNOWN))
            yield None
        else:
            yield bool(outcome)
            yield from _follow(part.blocks[not outcome], variables)


def _value(code: CodeType | None, variables: ChainMap[str, Any]) -> Any:
    if code is None:
        return _UNKNOWN
    given = {name: variables[name] for name in code.co_names if name in variables}
    if any(each is _UNKNOWN or hasattr(type(each), "__torch_function__") for each in given.values()):
        return _UNKNOWN
    try:
        value = eval(code, {"__builtins__": _PURE}, given)
    except Exception:
        return _UNKNOWN
    return value if type(value) in _PLAIN else _UNKNOWN
