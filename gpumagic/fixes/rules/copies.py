"""Make a copy that did not fit in pieces, or on the host."""

import ast

from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.program import Statement, all_calls, calls_in, receiver_of
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.record.census import as_typed
from gpumagic.record.report import HOST
from gpumagic.record.units import MiB

_IN_PLACE = {ast.Add: "add_", ast.Sub: "sub_", ast.Mult: "mul_", ast.Div: "div_"}
_BY_BATCH = "If it is a data set, keep it on the CPU, and move one batch at a time."
_ON_THE_HOST = 'map_location="cpu"'


def in_pieces(peak: MemoryPeak) -> Advice:
    """`a += b.to(a.device)` needs room for a whole copy of `b`."""
    if (statement := peak.statement) is None:
        return Advice()
    copies = calls_in(statement.node, "to", "cuda", "cpu")
    copy = next((call for call in copies if _is_from_elsewhere(peak, receiver_of(call))), None)
    if copy is None:
        converted = next((call for call in copies if _was_copied_whole(peak, receiver_of(call))), None)
        if converted is None:
            return Advice()
        source = statement.code(receiver_of(converted))
        return Advice(words=f"All of `{source}` is copied to {peak.device}, and converted there. {_BY_BATCH}")
    source = statement.code(receiver_of(copy))
    found = _operation_on(statement.node, copy)
    if found is None:
        return Advice(
            words=f"`{source}` does not fit on {peak.device} whole. {_BY_BATCH} For arithmetic, "
            f"`gpumagic.chunked.add_(a, {source})` and `apply_` work across devices, a piece at a time."
        )
    node, target, method = found
    keywords = "".join(f", {statement.code(keyword)}" for keyword in getattr(node, "keywords", ()))
    operands = f"{statement.code(target)}, {source}"
    call = f"add_({operands}{keywords})" if method == "add_" else f"apply_(torch.Tensor.{method}, {operands})"
    code, targets = f"gpumagic.chunked.{call}", getattr(statement.node, "targets", [target])
    is_in_place = not isinstance(node, ast.BinOp) or ast.unparse(targets[0]) == ast.unparse(target)
    if not is_in_place and isinstance(node, ast.expr):
        code = statement.rewritten({node: code})
    caveat = "It copies a piece at a time." + (f" It overwrites `{statement.code(target)}`." if not is_in_place else "")
    edit, reason = peak.editor.replace(statement, code), f"There was no room for a whole copy of `{source}`."
    return Advice(change("copy-in-pieces", "slower" if is_in_place else "variables", reason, edit, caveat=caveat))


def _is_from_elsewhere(peak: MemoryPeak, source: ast.expr) -> bool:
    """Whether it is a tensor without a graph, on another device, of the size that was refused."""
    path, evidence = ast.unparse(source), peak.evidence
    wanted = peak.requested or max((block.size for block, _ in peak.blocks if block.site == peak.site), default=0)
    for holding in evidence.census.holdings:
        if path in (as_typed(holding.path), holding.example) or path.startswith(f"{holding.path}["):
            is_the_size = holding.tensors > 1 or 0 <= wanted - holding.shown_bytes <= 20 * MiB
            is_away = holding.tensors > 1 or peak.device not in evidence.bytes_by_device(holding.storages)
            is_most = 5 * wanted >= evidence.demand
            return is_the_size and is_away and is_most and not holding.attached and holding.kind != "model"
    return False


def _was_copied_whole(peak: MemoryPeak, source: ast.expr) -> bool:
    """Whether a large tensor of the host arrived, and the same line then asked for it in another type."""
    holding = next(
        (holding for holding in peak.evidence.census.holdings if as_typed(holding.path) == ast.unparse(source)), None
    )
    if holding is None or holding.kind != "tensor" or peak.site.phase is not None:
        return False
    count = peak.evidence.bytes_by_device(holding.storages)[HOST]
    arrived = any(block.site == peak.site and 0 <= block.size - count <= 2 * MiB for block, _ in peak.blocks)
    is_converted = any(abs(peak.requested - count * ratio) <= 2 * MiB for ratio in (0.5, 2, 4, 8))
    return arrived and is_converted and 2 * (count + peak.requested) >= peak.demand


def _operation_on(statement: ast.stmt, copy: ast.Call) -> tuple[ast.AST, ast.expr, str] | None:
    """The statement's one elementwise operation with the copy, its other operand, and its in-place method."""
    value = getattr(statement, "value", None)
    operation: ast.AST
    operand: ast.expr
    if isinstance(statement, ast.AugAssign) and value is copy:
        operation, operand, method = statement, statement.target, _IN_PLACE.get(type(statement.op))
    elif isinstance(value, ast.BinOp) and value.right is copy:
        operation, operand, method = value, value.left, _IN_PLACE.get(type(value.op))
    elif isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and value.args == [copy]:
        operation, operand = value, value.func.value
        method = None if value.keywords and value.func.attr != "add_" else value.func.attr
    else:
        return None
    is_variable = isinstance(operand, ast.Name | ast.Attribute | ast.Subscript)
    return (operation, operand, method) if is_variable and method and method in _IN_PLACE.values() else None


def weights_on_the_host(peak: MemoryPeak) -> Advice:
    """A checkpoint that is loaded, or kept as the best so far, is a second set of weights on the GPU."""
    sources = [group.source for group in peak.groups if group.source and 5 * group.bytes >= peak.demand]
    statements = [peak.statement, *(peak.evidence.program.at(source.file, source.line) for source in sources)]
    for statement in filter(None, statements if peak.on_gpu else []):
        for call in all_calls(statement.node):
            if found := _on_the_host(peak.evidence, statement, call):
                edit = peak.editor.replace(statement, statement.rewritten({call: found[0]}))
                reason = "A second set of weights was on the GPU."
                return Advice(change("copy-on-cpu", "none", reason, edit, caveat=found[1]))
    return Advice()


def _on_the_host(evidence: Evidence, statement: Statement, call: ast.Call) -> tuple[str, str] | None:
    """The call that makes the same copy on the CPU, and what follows from that."""
    called, loads = ast.unparse(call.func), "`load_state_dict` takes weights from the CPU too."
    first = statement.code(call.args[0]) if call.args else ""
    if called == "torch.load" and first and "cpu" not in ast.unparse(call):
        others = [statement.code(keyword) for keyword in call.keywords if keyword.arg != "map_location"]
        return f"torch.load({', '.join([first, _ON_THE_HOST, *others])})", loads
    if not called.endswith("deepcopy") or len(call.args) != 1:
        return None
    if _is_models_state(evidence, call.args[0]):
        return f'{{k: v.to("cpu", copy=True) for k, v in {first}.items()}}', loads
    models = (holding for holding in evidence.census.holdings if holding.kind == "model")
    if any(first in map(as_typed, (holding.path, *holding.aliases)) for holding in models):
        on_cpu = 'torch.nn.Parameter(p.detach().to("cpu", copy=True), p.requires_grad)'
        caveat = "The copy's weights are then on the CPU, which suits a copy that is saved or kept, and not run."
        return f"{called}({first}, {{id(p): {on_cpu} for p in {first}.parameters()}}).cpu()", caveat
    return None


def _is_models_state(evidence: Evidence, value: ast.expr) -> bool:
    """An optimizer's is nested."""
    optimizers = {as_typed(optimizer.path) for optimizer in evidence.census.optimizers}
    is_state = isinstance(value, ast.Call) and ast.unparse(value.func).endswith(".state_dict")
    return is_state and ast.unparse(value).partition(".state_dict")[0] not in optimizers
