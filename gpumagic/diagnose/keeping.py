"""Find the statement that puts tensors into a holder, and rewrite it."""

import ast
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from gpumagic.diagnose.program import Program, Statement, as_receiver, assigned_names, calls_in, names_in
from gpumagic.record.census import Holding, as_typed
from gpumagic.record.trace import Site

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
)
_ALREADY_PLAIN = ("detach", "item", "tolist", "numpy")
_STEP = re.compile(r"\[[^\]]*\]|\.\w+")


@dataclass(frozen=True)
class Keeper:
    statement: Statement
    values: tuple[ast.expr, ...]
    """The expressions that are kept."""
    feeds_itself: bool = False
    """Like `state = cell(x, state)`: the holder is an input of its own next value."""

    @property
    def site(self) -> Site:
        source = self.statement.source
        return Site(source.line if self.statement.in_cell else None, source.file, source.line)


def find_keeper(program: Program, holding: Holding) -> Keeper | None:
    """The cell's own store into the holder, or else its call of the holder, or else a store in the code it called."""
    names = re.findall(r"(?:^|\.)([A-Za-z_]\w*)", re.sub(r"\['[^']*'\]| \(in .*", "", holding.path))
    if not names:
        return None
    stores = [keeper for statement in program.simple for keeper in _stores(statement, names[-1])]
    keys = re.findall(r"\['([^']*)'\]", holding.path)
    stores.sort(key=lambda each: (not all(key in each.statement.source.text for key in keys), not each.statement.loops))
    calls = [] if holding.kind == "tensor" and "[" in holding.path else list(_calls(program, names[0]))
    return next(iter([each for each in stores if each.statement.in_cell] + calls + stores), None)


def _last_name(node: ast.expr) -> str | None:
    while isinstance(node, ast.Subscript | ast.Call):
        node = node.value if isinstance(node, ast.Subscript) else getattr(node.func, "value", ast.Constant(None))
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def _mentions(node: ast.expr, name: str) -> bool:
    return any(getattr(each, "id", None) == name or getattr(each, "attr", None) == name for each in ast.walk(node))


def _stores(statement: Statement, name: str) -> Iterator[Keeper]:
    node = statement.node
    if isinstance(node, ast.AugAssign) and _last_name(node.target) == name:
        yield Keeper(statement, (node.value,))
    elif isinstance(node, ast.Assign):
        for target in node.targets:
            if isinstance(target, ast.Subscript) and _last_name(target) == name:
                yield Keeper(statement, (node.value,))
            elif any(_last_name(each) == name for each in getattr(target, "elts", [target])):
                if isinstance(node.value, ast.ListComp | ast.DictComp):
                    yield Keeper(
                        statement, (node.value.elt if isinstance(node.value, ast.ListComp) else node.value.value,)
                    )
                elif _mentions(node.value, name):
                    is_model_input = isinstance(node.value, ast.Call) and not ast.unparse(node.value).startswith(
                        "torch."
                    )
                    yield Keeper(statement, (node.value,), feeds_itself=is_model_input)
    for call in calls_in(node, *_ADDERS):
        if call.args and isinstance(call.func, ast.Attribute) and _last_name(call.func.value) == name:
            yield Keeper(statement, tuple(call.args if call.func.attr == "update" else call.args[-1:]))


def _calls(program: Program, root: str) -> Iterator[Keeper]:
    """`log(loss)` or `meter.update(loss)`, with the result unused."""
    for statement in program.simple:
        call = statement.node.value if isinstance(statement.node, ast.Expr) else None
        if statement.in_cell and isinstance(call, ast.Call) and root in names_in(call.func):
            values = (*call.args, *(keyword.value for keyword in call.keywords))
            yield from [Keeper(statement, values)] if values else ()


def with_method(keeper: Keeper, holding: Holding, method: str, suspects: Collection[str]) -> str | None:
    """The statement with `.method` on what it keeps. `suspects` are names known to lead to a graph.

    None unless it is clear which expressions are tensors.
    """
    inside = _STEP.findall(holding.example[len(holding.path) :]) if holding.example.startswith(holding.path) else []
    changes = {}
    for value in keeper.values:
        for node in _tensors_in(value, inside[1:], suspects, alone=len(keeper.values) == 1):
            changes[node] = f"{as_receiver(keeper.statement, node)}.{method}"
    return keeper.statement.rewritten(changes) if changes else None


def _tensors_in(node: ast.expr, steps: list[str], suspects: Collection[str], alone: bool) -> Iterator[ast.expr]:
    members = _members(node)
    if members is None:
        is_no_tensor = isinstance(node, ast.Constant | ast.Starred) or any(
            node is c for c in calls_in(node, *_ALREADY_PLAIN)
        )
        if not is_no_tensor and not steps and (alone or (names_in(node) & set(suspects) and not _is_a_count(node))):
            yield node
        return
    for step, member in members:
        is_named = step in steps
        yield from _tensors_in(
            member, steps[steps.index(step) + 1 :] if is_named else [], suspects, is_named or len(members) == 1
        )


def _members(node: ast.expr) -> list[tuple[str, ast.expr]] | None:
    """The parts of a literal or of a record's constructor, each with the step that would reach it."""
    if isinstance(node, ast.Dict):
        return [
            (f"[{getattr(key, 'value', None)!r}]", value) for key, value in zip(node.keys, node.values, strict=True)
        ]
    if isinstance(node, ast.List | ast.Tuple):
        return [(f"[{index}]", value) for index, value in enumerate(node.elts)]
    if (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Name)
        and (node.func.id[0].isupper() or node.func.id == "dict")
    ):
        form = "[{!r}]" if node.func.id == "dict" else ".{}"
        return [("", value) for value in node.args] + [(form.format(each.arg), each.value) for each in node.keywords]
    return None


def is_plain(node: ast.expr) -> bool:
    """Whether an expression surely has no graph."""
    return isinstance(node, ast.Constant) or _is_a_count(node) or bool(calls_in(node, *_ALREADY_PLAIN))


def _is_a_count(node: ast.expr) -> bool:
    return bool(re.search(r"^len\(|\.(size|numel|dim)\([^()]*\)$|\.shape(\[.*\])?$", ast.unparse(node)))


def idle_loop(statement: Statement) -> ast.stmt | None:
    """The outermost loop around a statement in which nothing is trained."""
    return next((loop for loop in statement.loops if not calls_in(loop, "backward", "step", "grad")), None)


def is_reset_each_step(program: Program, holding: Holding) -> bool:
    """Whether the training loop's own body empties or replaces the container."""
    training = {id(s.loops[-1]) for method in ("backward", "step") for s, _ in program.calls(method) if s.loops}
    cleared = [statement for statement, call in program.calls("clear") if holding.root in names_in(call)]
    replaced = [statement for statement in program.simple if holding.path in assigned_names(statement.node)]
    return any(
        each.loops and id(each.loops[-1]) in training and not _grows(each, holding) for each in cleared + replaced
    )


def is_capped(program: Program, holding: Holding) -> bool:
    """Whether a loop also takes entries out, or writes round a ring."""
    name = re.escape(re.split(r"[.\]]", as_typed(holding.path))[-1] or holding.root)
    cap = re.compile(rf"\b{name}\.pop(left)?\(|del \S*\b{name}\[|\b{name} = .*\b{name}\b.*\[-|^\S*\b{name}\[[^]]*%")
    return any(cap.search(ast.unparse(each.node)) for each in program.simple if each.loops or not each.in_cell)


def concatenation(program: Program, holding: Holding) -> tuple[Statement, list[ast.expr]] | None:
    """The statement in a loop that joins the holder to more, and what it joins."""
    name = as_typed(holding.path)
    for statement in (each for each in program.simple if each.loops and name in assigned_names(each.node)):
        for call in calls_in(statement.node, "cat", "concat", "concatenate", "vstack", "hstack"):
            pieces: list[ast.expr] = getattr(call.args[0], "elts", []) if call.args else []
            if call is getattr(statement.node, "value", None) and name in map(ast.unparse, pieces):
                return statement, pieces
    return None


def _grows(statement: Statement, holding: Holding) -> bool:
    return isinstance(statement.node, ast.Assign) and holding.root in names_in(statement.node.value)


def closure_return(program: Program) -> Keeper | None:
    """The `return` of a function that is passed to an optimizer's `step`, if it returns a tensor with its graph."""
    arguments = (
        value for _, call in program.calls("step") for value in (*call.args, *(k.value for k in call.keywords))
    )
    closures = {name for value in arguments for name in names_in(value)}
    for statement in program.simple:
        function = next((parent for parent in statement.parents[::-1] if isinstance(parent, ast.FunctionDef)), None)
        value = statement.node.value if isinstance(statement.node, ast.Return) else None
        if value and function and function.name in closures and not calls_in(value, *_ALREADY_PLAIN):
            return Keeper(statement, (value,))
    return None
