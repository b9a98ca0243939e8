"""The remedies when a copy did not fit."""

import ast

from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.program import Statement, calls_in
from gpumagic.record.census import as_typed
from gpumagic.record.report import HOST
from gpumagic.record.trace import Shortage
from gpumagic.record.units import MiB

_IN_PLACE = {ast.Add: "add_", ast.Sub: "sub_", ast.Mult: "mul_", ast.Div: "div_"}
_ON_THE_HOST = 'map_location="cpu"'


def copy_in_pieces(evidence: Evidence, statement: Statement, shortage: Shortage) -> str | None:
    """`a += b.to(a.device)` needs room for a whole copy of `b`."""
    copies = calls_in(statement.node, "to", "cuda", "cpu")
    copy = next((each for each in copies if _is_from_elsewhere(evidence, _receiver(each), shortage)), None)
    if copy is None:
        return None
    source = statement.code(_receiver(copy))
    found = _operation_on(statement.node, copy)
    if found is None:
        return (
            f"`{source}` does not fit on {shortage.device} whole. `gpumagic.chunked.add_(a, {source})` and `apply_` "
            "work across devices, a piece at a time."
        )
    node, target, method = found
    keywords = "".join(f", {statement.code(each)}" for each in getattr(node, "keywords", ()))
    operands = f"{statement.code(target)}, {source}"
    call = f"add_({operands}{keywords})" if method == "add_" else f"apply_(torch.Tensor.{method}, {operands})"
    code, targets = f"gpumagic.chunked.{call}", getattr(statement.node, "targets", [target])
    is_in_place = not isinstance(node, ast.BinOp) or ast.unparse(targets[0]) == ast.unparse(target)
    if not is_in_place and isinstance(node, ast.expr):
        code = statement.rewritten({node: code})
    caveat = "" if is_in_place else f" It overwrites `{statement.code(target)}`."
    return f"Replace {statement.place()} with `import gpumagic; {code}`, which copies a piece at a time.{caveat}"


def _receiver(call: ast.Call) -> ast.expr:
    return call.func.value if isinstance(call.func, ast.Attribute) else call.func


def _is_from_elsewhere(evidence: Evidence, source: ast.expr, shortage: Shortage) -> bool:
    """Whether it is a tensor without a graph, on another device, of the size that was refused."""
    path = ast.unparse(source)
    for holding in evidence.census.holdings:
        if path in (as_typed(holding.path), holding.example) or path.startswith(f"{holding.path}["):
            is_the_size = holding.tensors > 1 or 0 <= (shortage.requested or 0) - holding.shown_bytes <= 20 * MiB
            is_away = holding.tensors > 1 or shortage.device not in evidence.bytes_by_device(holding.storages)
            is_most = 5 * (shortage.requested or 0) >= evidence.demand
            return is_the_size and is_away and is_most and not holding.attached and holding.kind != "model"
    return False


def _operation_on(statement: ast.stmt, copy: ast.Call) -> tuple[ast.AST, ast.expr, str] | None:
    """The statement's one elementwise operation with the copy, its other operand, and its in-place method."""
    value = getattr(statement, "value", None)
    found: tuple[ast.AST, ast.expr, str | None] | None = None
    if isinstance(statement, ast.AugAssign) and value is copy:
        found = statement, statement.target, _IN_PLACE.get(type(statement.op))
    elif isinstance(value, ast.BinOp) and value.right is copy:
        found = value, value.left, _IN_PLACE.get(type(value.op))
    elif isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and value.args == [copy]:
        found = value, value.func.value, None if value.keywords and value.func.attr != "add_" else value.func.attr
    is_variable = found is not None and isinstance(found[1], ast.Name | ast.Attribute | ast.Subscript)
    return (
        (found[0], found[1], found[2])
        if found and found[2] in _IN_PLACE.values() and is_variable and found[2]
        else None
    )


def weights_on_the_host(evidence: Evidence, statement: Statement, shortage: Shortage) -> str | None:
    """A checkpoint that is loaded, or kept as the best so far, is a second set of weights on the card."""
    for call in (node for node in ast.walk(statement.node) if isinstance(node, ast.Call)):
        called, new = ast.unparse(call.func), None
        if called == "torch.load" and call.args and "cpu" not in ast.unparse(call):
            others = [statement.code(each) for each in call.keywords if each.arg != "map_location"]
            new = f"torch.load({', '.join([statement.code(call.args[0]), _ON_THE_HOST, *others])})"
        elif called.endswith("deepcopy") and call.args and _is_models_state(evidence, call.args[0]):
            new = f'{{k: v.to("cpu", copy=True) for k, v in {statement.code(call.args[0])}.items()}}'
        if new and shortage.device != HOST:
            code = statement.rewritten({call: new})
            return f"Replace {statement.place()} with `{code}`. `load_state_dict` takes weights from the CPU too."
    return None


def _is_models_state(evidence: Evidence, value: ast.expr) -> bool:
    """An optimizer's is nested."""
    optimizers = {as_typed(each.path) for each in evidence.census.optimizers}
    is_state = isinstance(value, ast.Call) and ast.unparse(value.func).endswith(".state_dict")
    return is_state and ast.unparse(value).partition(".state_dict")[0] not in optimizers
