"""Find the statement that puts tensors into a holder, and rewrite it."""

import ast
import re
from collections.abc import Collection, Iterator

from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.program import Program, Statement, as_receiver, calls_in
from gpumagic.diagnose.stores import Keeper, stores_in
from gpumagic.record.census import Holding, as_typed, root_of
from gpumagic.record.names import assigned_names, names_in

_ALREADY_PLAIN = ("detach", "item", "tolist", "numpy")
_FACTORIES = ("empty", "eye", "full", "ones", "rand", "randn", "tensor", "zeros")
_STEP = re.compile(r"\[[^\]]*\]|\.\w+")


def find_keepers(evidence: Evidence, holding: Holding) -> list[Keeper]:
    """The statements that may put tensors into a holder, the likeliest first.

    A store under the holder's own path comes before a call that is handed it, and a store under its last name.
    """
    program, paths = evidence.program, [as_typed(holding.path), *sorted(holding.aliases)]
    names = re.findall(r"(?:^|\.)([A-Za-z_]\w*)", re.sub(r"\['[^']*'\]", "", paths[0]))
    if not names:
        return []
    variables = {held.root for held in evidence.census.holdings} - {holding.root, *paths}
    last_names = dict.fromkeys([names[-1], *(path for path in paths if path.isidentifier())])
    stores = [keeper for name in last_names for statement in program.simple for keeper in stores_in(statement, name)]
    keys = re.findall(r"\['([^']*)'\]", holding.path)
    exact = [keeper for keeper in stores if any(keeper.target.startswith(path) for path in paths)]
    # `train.losses` is another list than `val.losses`, but `self.losses` may be either.
    similar = [
        keeper for keeper in stores if keeper not in exact and not _is_anothers(keeper, holding, variables, keys)
    ]
    calls = [] if holding.kind == "tensor" and "[" in holding.path else list(_calls(program, names[0]))
    ordered = [
        *(keeper for keeper in similar if keeper.statement.in_cell and not keeper.statement.function),
        *calls,
        *similar,
    ]
    in_loops = [keeper for keeper in exact if keeper.statement.loops]
    others = sorted([*exact, *ordered], key=lambda keeper: not keeper.repeats)
    return list(dict.fromkeys([*in_loops, *others]))


def _is_anothers(keeper: Keeper, holding: Holding, variables: set[str], keys: list[str]) -> bool:
    root = root_of(keeper.target)
    has_other_key = (
        bool(keys) and bool(re.search(r"\['", keeper.target)) and not all(key in keeper.target for key in keys)
    )
    is_global = keeper.statement.function is None and root != holding.root and root != keeper.target
    return has_other_key or root in variables or is_global


def _calls(program: Program, root: str) -> Iterator[Keeper]:
    """`log(loss)` or `meter.update(loss)`, or `log(history, loss)`, with the result unused."""
    for statement in program.simple:
        call = statement.node.value if isinstance(statement.node, ast.Expr) else None
        is_other_method = isinstance(call, ast.Call) and getattr(call.func, "attr", "") in ("append", "backward")
        if isinstance(call, ast.Call) and root in names_in(call) and not is_other_method:
            given = (*call.args, *(keyword.value for keyword in call.keywords))
            values = tuple(node for node in given if root not in names_in(node))
            if values and ast.unparse(call.func) != "print":
                yield Keeper(statement, values)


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
    if steps and isinstance(node, ast.DictComp | ast.ListComp):
        yield from _tensors_in(node.value if isinstance(node, ast.DictComp) else node.elt, steps[1:], suspects, True)
        return
    members = _members(node)
    if members is None:
        is_suspect = alone or (names_in(node) & set(suspects) and not _is_a_count(node))
        if is_suspect and _may_have_a_graph(node) and not steps:
            yield node
        return
    for step, member in members:
        is_named = step in steps
        yield from _tensors_in(
            member, steps[steps.index(step) + 1 :] if is_named else [], suspects, is_named or len(members) == 1
        )


def _may_have_a_graph(node: ast.expr) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        is_new = ast.unparse(node.func.value) == "torch" and node.func.attr.removesuffix("_like") in _FACTORIES
        return node.func.attr not in _ALREADY_PLAIN and not is_new
    return not isinstance(node, ast.Constant | ast.Starred)


def _members(node: ast.expr) -> list[tuple[str, ast.expr]] | None:
    """The parts of a literal or of a record's constructor, each with the step that would reach it."""
    if isinstance(node, ast.Dict):
        return [
            (f"[{getattr(key, 'value', None)!r}]", value) for key, value in zip(node.keys, node.values, strict=True)
        ]
    if isinstance(node, ast.List | ast.Tuple):
        return [(f"[{index}]", value) for index, value in enumerate(node.elts)]
    name = getattr(node.func, "id", "") if isinstance(node, ast.Call) else ""
    if isinstance(node, ast.Call) and (name[:1].isupper() or name == "dict"):
        form = "[{!r}]" if name == "dict" else ".{}"
        return [("", value) for value in node.args] + [
            (form.format(keyword.arg), keyword.value) for keyword in node.keywords
        ]
    return None


def _is_a_count(node: ast.expr) -> bool:
    return bool(re.search(r"^len\(|\.(size|numel|dim)\([^()]*\)$|\.shape(\[.*\])?$", ast.unparse(node)))


def concatenation(program: Program, holding: Holding) -> tuple[Statement, list[ast.expr]] | None:
    """The statement in a loop that joins the holder to more, and what it joins."""
    name = as_typed(holding.path)
    for statement in program.simple:
        if not statement.loops or name not in assigned_names(statement.node):
            continue
        for call in calls_in(statement.node, "cat", "concat", "concatenate", "vstack", "hstack"):
            pieces: list[ast.expr] = getattr(call.args[0], "elts", []) if call.args else []
            if call is getattr(statement.node, "value", None) and name in map(ast.unparse, pieces):
                return statement, pieces
    return None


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
