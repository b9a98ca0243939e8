"""The statements of a notebook's earlier cells, and which of them must run again for a change to reach a cell."""

import ast
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence

from gpumagic.diagnose.program import Statement, calls_in
from gpumagic.record.cell_syntax import parse
from gpumagic.record.names import DEFINITIONS, binds, names_in, reads
from gpumagic.record.report import Source
from gpumagic.record.trace import SourceFile

_TRAINING = ("backward", "step", "fit")
_EVALUATING = ("evaluate", "predict", "validate", "test", "generate")
_SAVING = ("save", "save_pretrained", "save_model", "push_to_hub")
_CONTROL = re.compile(r"%(freeze|unfreeze|recompute|offload)\b")


def statements_of(cells: Iterable[SourceFile]) -> list[Statement]:
    """The outermost ones that ran to their ends, oldest first."""
    found = []
    for cell in cells:
        text, tree = parse(cell.lines)
        for node in tree.body:
            if (node.end_lineno or 0) < (cell.failed_at or math.inf):
                source = Source(f"<cell {cell.cell}>", cell.cell, node.lineno, cell.lines[node.lineno - 1].strip())
                found.append(Statement(node, (), source, False, text))
    return found


def code_of(statement: Statement) -> str:
    """As it was typed."""
    if isinstance(statement.node, ast.Pass):  # A magic.
        return statement.source.text
    decorators = [f"@{ast.unparse(decorator)}" for decorator in getattr(statement.node, "decorator_list", ())]
    return "\n".join([*decorators, ast.get_source_segment(statement.text, statement.node) or ""])


def needed_by(statements: Sequence[Statement], names: Collection[str], models: Collection[str] = ()) -> list[Statement]:
    """Those that made or prepared these variables, and what those need in turn. `models` are the modules' names."""
    wanted, found = set(names), []
    for statement in statements[::-1]:
        bound = binds(statement.node)
        if wanted & (bound | _prepares(statement)) and not _does_the_work(statement, models):
            found.append(statement)
            wanted = (wanted - bound) | _reads(statement)
    return found[::-1]


def following_from(statements: Sequence[Statement], is_changed: Callable[[Statement], bool]) -> list[Statement]:
    """Those that change, and those that use their results.

    A variable that was assigned again since, as by `model = wrap(model)`, no longer has the value that such a statement
    needs. So the statement that gave it that value comes too.
    """
    chosen = {at for at, statement in enumerate(statements) if is_changed(statement)}
    bound = [binds(statement.node) for statement in statements]
    read = list(map(_reads, statements))
    while chosen:
        changed, found = set[str](), set(chosen)
        for at, statement in enumerate(statements):
            if at in chosen or changed & read[at]:
                for name in read[at] - changed:
                    if any(name in later_names for later_names in bound[at:]):
                        found.update([before for before in range(at) if name in bound[before]][-1:])
                found.add(at)
                changed |= bound[at] | _prepares(statement)
            else:
                changed -= bound[at]
        if found == chosen:
            break
        chosen = found
    return [statements[at] for at in sorted(chosen)]


def _reads(statement: Statement) -> set[str]:
    return reads(statement.node) | (_prepares(statement) if isinstance(statement.node, ast.Pass) else set())


def _prepares(statement: Statement) -> set[str]:
    """The variables that it changes in place, as `model.to(device)` and `args.seed = 1` do."""
    node = statement.node
    if isinstance(node, ast.Pass):
        text = statement.source.text
        return set(re.findall(r"(?<![\w.%-])[^\W\d]\w*", text)) if _CONTROL.match(text) else set()
    if isinstance(node, DEFINITIONS):
        return set()
    changed = [inner for inner in ast.walk(node) if isinstance(getattr(inner, "ctx", None), ast.Store)]
    calls = [
        inner.value for inner in ast.walk(node) if isinstance(inner, ast.Expr) and isinstance(inner.value, ast.Call)
    ]
    parts = [node for node in (*changed, *(call.func for call in calls)) if not isinstance(node, ast.Name | ast.Tuple)]
    roots = {_root(node) for node in parts}
    if isinstance(node, ast.For) and roots & binds(node.target):  # `for p in model.parameters(): p.x = 1`
        roots |= names_in(node.iter)
    return roots - binds(node) - {"", "torch", "os"}


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", "")


def _does_the_work(statement: Statement, models: Collection[str]) -> bool:
    """Training, evaluating and saving are never repeated. A model's own `train()` only sets its mode."""
    trains = any(_root(call) not in models for call in calls_in(statement.node, "train"))
    works = trains or bool(calls_in(statement.node, *_TRAINING, *_EVALUATING, *_SAVING))
    return works and not isinstance(statement.node, DEFINITIONS)
