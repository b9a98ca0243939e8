"""Avoid large tensors that exist only for the length of one line."""

import ast
import itertools
import math
import re

from gpumagic.diagnose import shapes
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.program import Statement, calls_in
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.edits import Editor
from gpumagic.fixes.in_place_form import in_place_form
from gpumagic.fixes.library_object import ask, library_objects_of
from gpumagic.fixes.memory_peak import MemoryPeak, peak_of
from gpumagic.fixes.rules import attention_weights, batches, operators
from gpumagic.record.names import names_in
from gpumagic.record.report import Shaped
from gpumagic.record.units import MiB, as_opening

_CHUNKED = "`gpumagic.chunked.apply_` does an elementwise operation a piece at a time."
_BY_ROWS = "Do this line on a slice at a time, as `gpumagic.chunked.rows` does."
_NEW_AXIS = re.compile(r"([\w.]+?)(?:\[[^]]*None[^]]*\]|\.unsqueeze\([^)]*\))")
_ATTENTION = "`F.scaled_dot_product_attention`, which libraries call `sdpa`, never builds that matrix."


def oversized(evidence: Evidence, cause: Cause) -> Advice:
    peak = peak_of(evidence, cause.finding.device)
    statement = evidence.program.at_site(cause.site)
    if peak is None or not statement:
        return Advice(words=_BY_ROWS)
    if any(known := operators.known(peak)) or any(known := known_shapes(peak)):
        return known
    if _has_graph(evidence):  # In-place operations can overwrite what autograd has saved.
        smaller = batches.in_pieces(peak) if peak.site.phase else Advice()
        return smaller if any(smaller) else Advice(words=_BY_ROWS)
    floats = {
        holding.path: holding.shown_bytes
        for holding in evidence.census.holdings
        if holding.kind == "tensor" and holding.is_plain_float
    }
    edit = Editor(evidence).replace(statement, in_place_form(statement, floats))
    changes = change("in-place", "none", f"{as_opening(statement.place())} held several intermediates at once.", edit)
    return Advice(changes, f"If that is not enough, {_CHUNKED}" if changes else _BY_ROWS)


def known_shapes(peak: MemoryPeak) -> Advice:
    """All pairs of two sets of points, and all pairs of a sequence's positions."""
    statement = peak.statement
    large = [form for form in (peak.request, *peak.tensors[:1]) if form]
    large = [form for form in large if 5 * shapes.total_bytes([form]) >= peak.demand]
    operands = statement and (_paired_by_shape(peak, statement) or _pairwise_operands(statement))
    if operands and peak.site.phase != "backward":
        pair = ", ".join(operands)
        if not _has_graph(peak.evidence):
            pieces = f" `gpumagic.chunked.cdist({pair})` and `nearest` also work in blocks."
        else:
            pieces = ""
        return Advice(
            words="If these are pairwise distances, "
            f"`torch.cdist({pair})` needs no tensor of all the differences.{pieces}"
        )
    if any(unneeded := attention_weights.not_needed(peak)):
        return unneeded
    for form in filter(shapes.is_square, large):
        if _is_attention(peak, form):
            own = ask(peak, lambda library: library.fused_attention(peak)) or Advice()
            words = f"There is a score for every pair of {form.shape[-1]} positions, as in attention."
            is_fused = any(getattr(library, "is_fused", False) for library in library_objects_of(peak))
            is_fused |= any(peak.evidence.program.calls("scaled_dot_product_attention"))
            return Advice() if is_fused else Advice(own.changes, f"{words} {_ATTENTION} {own.words}".strip())
    # Each layer's scores may be small, and all of them large.
    squares = [form for _, form in peak.evidence.activity.forms if shapes.is_square(form)]
    scores = sum(block.size for block, _ in peak.blocks if any(0 <= block.size - form.bytes <= MiB for form in squares))
    return (5 * scores >= peak.demand and ask(peak, lambda library: library.fused_attention(peak))) or Advice()


def _is_attention(peak: MemoryPeak, square: Shaped) -> bool:
    """Its side is the length of a sequence of vectors, as that of a square image is not."""
    trace, side = peak.evidence.trace, square.shape[-1]
    forms = [*peak.inputs, *itertools.chain(*trace.scene.operands), *(form for _, form in trace.activity.forms)]
    is_sequence = any(form.shape.count(side) == 1 and side in form.shape[-3:] and len(form.shape) > 1 for form in forms)
    is_stack = math.prod(square.shape[:-2]) > 1  # A single matrix may as well be of distances.
    return is_sequence and (is_stack or any(peak.evidence.program.calls("softmax")))


def broadcast(peak: MemoryPeak) -> Advice:
    """A column against a row: the request has every pair of two variables' elements."""
    statement, request, operands = peak.statement, peak.request, peak.evidence.trace.scene.operands
    if statement is None or request is None or any(isinstance(node, ast.MatMult) for node in ast.walk(statement.node)):
        return Advice()
    named = {form.name: form for frame in operands for form in frame if form.name in names_in(statement.node)}
    for column, row in itertools.permutations(named.values(), 2):
        is_column = bool(row.shape) and column.shape == (*row.shape, 1)
        if is_column and math.prod(request.shape) == math.prod(row.shape) * row.shape[-1] > math.prod(column.shape):
            return Advice(
                words=f"`{column.name}` has one more dimension than `{row.name}`, so they broadcast, and every element "
                "of one meets every element of the other. If they should pair up, use "
                f"`{column.name}.view_as({row.name})`."
            )
    return Advice()


def _has_graph(evidence: Evidence) -> bool:
    activity = evidence.activity
    return bool(activity.backwards) or any(call.with_grad and call.nodes for call in activity.calls)


def _paired_by_shape(peak: MemoryPeak, statement: Statement) -> tuple[str, str] | None:
    """Two sets of rows, where the request has a row for each pair and the line subtracts."""
    shape = peak.request.shape if peak.request else ()
    frames = peak.evidence.trace.scene.operands
    if len(shape) != 3 or not any(isinstance(node, ast.Sub) for node in ast.walk(statement.node)):
        return None
    named = {form.name: form.shape for frame in frames[::-1] for form in frame if form.name in names_in(statement.node)}
    pairs = itertools.permutations(named, 2)
    return next(((a, b) for a, b in pairs if (named[a], named[b]) == (shape[::2], shape[1:])), None)


def _pairwise_operands(statement: Statement) -> tuple[str, str] | None:
    """The `a` and `b` of `a[:, None] - b[None]`, however the new axes are written."""
    for node in ast.walk(statement.node):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
            left, right = (_NEW_AXIS.fullmatch(ast.unparse(side)) for side in (node.left, node.right))
            if left and right:
                return left[1], right[1]
    return None


def outside_a_model(peak: MemoryPeak) -> Advice:
    """One line asks for a large part of the device, and no model is running."""
    statement = peak.statement
    if statement is None or peak.site.phase is not None or 3 * peak.requested < peak.demand:
        return Advice()
    if peak.request and shapes.has_all_pairs(peak.request):
        return Advice(words="Work out a slice of those rows at a time, and keep only what you need of each slice.")
    operators = {type(node.op) for node in ast.walk(statement.node) if isinstance(node, ast.BinOp)}
    if peak.is_hopeless and operators and ast.MatMult not in operators:
        return Advice(
            words="That is more than the whole device. Check the shapes of this line's operands: an extra dimension "
            "in one makes them broadcast, so that every element of one meets every element of the other."
        )
    names_a_device = any(isinstance(node, ast.keyword) and node.arg == "device" for node in ast.walk(statement.node))
    is_a_copy = names_a_device and calls_in(statement.node, "tensor", "as_tensor", "asarray")
    if (is_a_copy or calls_in(statement.node, "to", "cuda")) and not peak.is_building:
        return Advice(words="If this line moves a whole data set, keep that on the CPU, and move one batch at a time.")
    return Advice()
