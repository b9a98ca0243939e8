"""Keep `nn.MultiheadAttention` from building the scores of every pair of positions."""

import ast
from collections import defaultdict

from gpumagic.diagnose import shapes
from gpumagic.diagnose.program import Statement, all_calls
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.record.trace import NO_MODULE, Block

_OWN_LAYERS = ("TransformerEncoderLayer", "TransformerDecoderLayer")
_FLAG, _POSITION = "need_weights", 4
_PROJECTIONS = 3
"""Nothing in it but the scores is larger than this many outputs."""


def not_needed(peak: MemoryPeak) -> Advice:
    by_statement: defaultdict[tuple[str | None, int | None], int] = defaultdict(int)
    for block in _scores(peak):
        by_statement[block.site.source_line if block.site else (None, None)] += block.size
    if 5 * sum(by_statement.values()) < peak.demand:
        return Advice()
    statements = [peak.evidence.program.at(*place) for place in by_statement]
    calls = [(statement, call) for statement in statements if statement and (call := _call_in(statement))]
    if not calls:
        return Advice()
    edits = [peak.editor.replace(statement, statement.with_keyword(call, _FLAG, "False")) for statement, call in calls]
    reason = "`nn.MultiheadAttention` built a weight for every pair of positions, and nothing read them."
    changes = change("no-attention-weights", "none", reason, *edits) if all(_is_unread(*call) for call in calls) else []
    cause = "By default, `nn.MultiheadAttention` builds a weight for every pair of positions, in order to return them."
    otherwise = f" If you do not need them, pass `{_FLAG}=False` on {calls[0][0].place()}."
    return Advice(changes, cause if changes else cause + otherwise)


def _scores(peak: MemoryPeak) -> list[Block]:
    """PyTorch's own transformer layers do not ask for the weights."""
    activity, request, found = peak.evidence.activity, peak.request, []
    names = activity.modules
    for block, category in peak.wanted_blocks:
        module = block.site.module if block.site and category in ("activations", "temporaries") else NO_MODULE
        if module == NO_MODULE or names[module].kind != "MultiheadAttention":
            continue
        if (parent := names[module].parent) != NO_MODULE and names[parent].kind in _OWN_LAYERS:
            continue
        output = min((form.bytes for owner, form in activity.forms if owner == module), default=block.size)
        is_requested = request is not None and shapes.is_square(request) and block.size == peak.requested
        if is_requested or block.size > (_PROJECTIONS + 1) * output:
            found.append(block)
    return found


def _call_in(statement: Statement) -> ast.Call | None:
    """The one call that has a query, a key and a value, and leaves the flag on."""
    found = []
    for call in all_calls(statement.node):
        named = {keyword.arg: keyword.value for keyword in call.keywords}
        has_inputs = len(call.args) + len(named.keys() & {"query", "key", "value"}) >= _PROJECTIONS
        is_on = _FLAG not in named or getattr(named[_FLAG], "value", None) is True
        if has_inputs and is_on and len(call.args) <= _POSITION and None not in named:
            found.append(call)
    return found[0] if len(found) == 1 else None


def _is_unread(statement: Statement, call: ast.Call) -> bool:
    """Whether only the first result is taken, or the second goes to a local variable that nothing reads."""
    node = statement.node
    firsts = (inner for inner in ast.walk(node) if isinstance(inner, ast.Subscript) and inner.value is call)
    if any(getattr(node.slice, "value", None) == 0 for node in firsts):
        return True
    parts = getattr(node.targets[0], "elts", []) if isinstance(node, ast.Assign) and node.value is call else []
    if len(parts) != 2 or not isinstance(parts[1], ast.Name):
        return False
    if statement.function is None:
        return parts[1].id == "_"
    names = (node for node in ast.walk(statement.function) if isinstance(node, ast.Name))
    return not any(node.id == parts[1].id and isinstance(node.ctx, ast.Load) for node in names)
