"""Work out an expression a few rows at a time, whatever its operators are. Only a simulation shows that it can be."""

import ast
from collections import Counter
from collections.abc import Iterator

from gpumagic.diagnose.program import Statement
from gpumagic.diagnose.shares import module_of
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.record.census import root_of
from gpumagic.record.changes import Change
from gpumagic.record.names import binds, names_in
from gpumagic.record.trace import BEFORE, NO_MODULE
from gpumagic.record.units import as_opening

_PIECES = (2, 4, 8, 16, 32)
_LEAST_SHARE, _MOST_EXPRESSIONS = 0.3, 3
_OPERATIONS = (ast.Call, ast.BinOp)
_WITH_THEIR_OWN_FLOW = (ast.comprehension, ast.Lambda, ast.IfExp, ast.BoolOp, ast.NamedExpr, ast.Await, ast.Yield)
_ABOUT_A_TENSOR = ("shape", "device", "dtype")


def in_pieces(peak: MemoryPeak) -> Advice:
    if not peak.evidence.trace.goal:
        return Advice()
    fixed, changes = _never_tensors(peak), list[Change]()
    for statement, held in _heavy_statements(peak):
        for expression in _expressions(statement)[:_MOST_EXPRESSIONS]:
            if not (operands := list(_operands(expression, fixed))):
                continue
            for pieces in _PIECES:
                code = statement.rewritten({expression: _call(statement, expression, operands, pieces)})
                edit = peak.editor.replace(statement, code)
                reason = f"{as_opening(statement.place())} worked on all rows at once. Now it takes {pieces} pieces."
                saves, target = held - held // pieces, statement.code(expression)
                changes += change("line-in-pieces", "slower", reason, edit, saves=saves, target=target)
    return Advice(changes)


def _heavy_statements(peak: MemoryPeak) -> list[tuple[Statement, int]]:
    """With the bytes that each has made, and that no remedy for a layer reaches."""
    program, names = peak.evidence.program, peak.modules
    with_parts = {name.parent for name in names} | {NO_MODULE}
    statements, held = dict[ast.stmt, Statement](), Counter[ast.stmt]()
    for block, category in peak.blocks:
        is_work = category in ("activations", "temporaries", "other") and block.born != BEFORE
        if is_work and block.site and module_of(block) in with_parts:
            found = (program.in_cell(block.site.line), program.at_site(block.site))
            own = {statement.node: statement for statement in found if statement}
            statements |= own
            held.update(dict.fromkeys(own, block.size))
    # What is rehearsed must not train.
    training = [program.at(*line) for backward in peak.evidence.activity.backwards for line in backward.stack]
    heavy = ((statements[node], count) for node, count in held.most_common() if count >= _LEAST_SHARE * peak.demand)
    return [(statement, count) for statement, count in heavy if statement not in training]


def _expressions(statement: Statement) -> list[ast.expr]:
    """From the outside in, since the last operation may need all rows, as a mean does."""
    value = getattr(statement.node, "value", None)
    nodes = list(ast.walk(value)) if value else []
    if any(isinstance(node, _WITH_THEIR_OWN_FLOW) for node in nodes):
        return []
    return [node for node in nodes if isinstance(node, _OPERATIONS) and _has_intermediates(node)]


def _has_intermediates(expression: ast.expr) -> bool:
    """A function of the user's may have any number of them."""
    is_a_function = isinstance(expression, ast.Call) and isinstance(expression.func, ast.Name)
    return is_a_function or sum(isinstance(node, _OPERATIONS) for node in ast.walk(expression)) > 1


def _never_tensors(peak: MemoryPeak) -> set[str]:
    """The names of imports, definitions and models."""
    evidence = peak.evidence
    nodes = (statement.node for statement in (*evidence.earlier, *evidence.program.statements))
    defining = (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef))
    models = (root_of(name.path) for name in evidence.modules)
    return {"torch", "self", "device", *models}.union(*map(binds, defining))


def _operands(node: ast.AST, fixed: set[str]) -> Iterator[ast.expr]:
    """The largest parts that only look something up, such as `x`, `batch.mask` and `data[i : i + 64]`."""
    if isinstance(node, ast.expr) and (root := _root(node)) and root not in fixed:
        yield node
    elif isinstance(node, ast.Call):
        receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        for part in (*receiver, *node.args, *node.keywords):
            yield from _operands(part, fixed)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _operands(child, fixed)


def _root(node: ast.expr) -> str | None:
    while isinstance(node, ast.Subscript | ast.Attribute) and getattr(node, "attr", "") not in _ABOUT_A_TENSOR:
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _call(statement: Statement, expression: ast.expr, operands: list[ast.expr], pieces: int) -> str:
    """Each operand becomes a parameter, which is named after its variable where that hides nothing."""
    parameters: dict[str, str] = {}
    for operand in sorted(operands, key=lambda node: not isinstance(node, ast.Name)):
        name = _root(operand) or ""
        while name in parameters.values() or (name != _root(operand) and name in names_in(expression)):
            name += "_"
        parameters.setdefault(statement.code(operand), name)
    body = statement.rewritten({operand: parameters[statement.code(operand)] for operand in operands}, expression)
    function = f"lambda {', '.join(parameters.values())}: {body}"
    return f"gpumagic.chunked.rows({function}, {', '.join(parameters)}, pieces={pieces})"
