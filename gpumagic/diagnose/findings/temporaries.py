"""oversized-temporary: one line builds several full-size intermediates."""

import ast
import re
from collections.abc import Iterator

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.findings.dominance import blocks_wanted
from gpumagic.diagnose.in_place import ELEMENTWISE, in_place_form
from gpumagic.diagnose.program import Statement
from gpumagic.diagnose.timeline import Instant
from gpumagic.record.report import Finding, Severity
from gpumagic.record.trace import Block, Site
from gpumagic.record.units import size

_CHUNKED = "`gpumagic.chunked` (`apply_`, `add_`, `cdist`, `nearest`) works through such tensors in pieces."
_METHODS = ELEMENTWISE | {
    "softmax",
    "log_softmax",
    "clone",
    "contiguous",
    "masked_fill",
    "matmul",
    "mm",
    "sort",
    "repeat",
}
_METHODS |= {"add", "sub", "mul", "div", "float", "double", "cumsum"}
_NEW_AXIS = re.compile(r"([\w.]+?)(?:\[[^]]*None[^]]*\]|\.unsqueeze\([^)]*\))")


def oversized_temporary(evidence: Evidence) -> Iterator[Finding]:
    for device in evidence.histories:
        instant = evidence.critical(device)
        if instant is None:
            continue
        site = evidence.shortage.site if evidence.shortage and evidence.ran_out(device) else instant.site
        if site is None or site.file is None or site.phase in ("backward", "optimizer"):
            continue
        statement = evidence.program.at(site.file, site.file_line)
        if statement is None or "chunked." in statement.source.text or not _does_arithmetic(statement):
            continue
        wanted = blocks_wanted(evidence, device, instant)
        made = [(block, category) for block, category in wanted if _is_from_this_run(evidence, block, site, instant)]
        largest = max((block.size for block, _ in made), default=0)
        full_size = [(block, category) for block, category in made if 8 * block.size >= largest]
        passing = sum(block.size for block, category in full_size if category == "temporaries")
        total = sum(block.size for block, _ in wanted)
        is_large = passing >= thresholds.NOTEWORTHY_BYTES or evidence.ran_out(device)
        is_several = len(full_size) >= 2 or _pairwise_operands(statement) is not None
        if is_several and is_large and passing >= thresholds.TEMPORARY_SHARE * total:
            yield _finding(evidence, device, site, statement, [block for block, _ in full_size], passing, total)


def _is_from_this_run(evidence: Evidence, block: Block, site: Site, instant: Instant) -> bool:
    """Made by this line, in this module call. What the layers of a model make is theirs, not the calling line's."""
    if block.site is None or block.site[1:4] != site[1:4] or block.label:
        return False
    began = max((time for time in evidence.trace.activity.epochs if time <= instant.time), default=0)
    return block.born >= began and (site.phase is None or _is_users_forward(evidence, site))


def _is_users_forward(evidence: Evidence, site: Site) -> bool:
    statement = evidence.program.at(site.file, site.file_line)
    kind = evidence.trace.activity.modules[site.module].kind
    return statement is not None and any(
        isinstance(parent, ast.ClassDef) and parent.name == kind for parent in statement.parents
    )


def _finding(
    evidence: Evidence, device: str, site: Site, statement: Statement, blocks: list[Block], passing: int, total: int
) -> Finding:
    failed = evidence.ran_out(device)
    largest, place = max(block.size for block in blocks), evidence.place(site)
    what = f"{len(blocks)} tensors of up to {size(largest)} at once" if blocks[1:] else f"a tensor of {size(largest)}"
    message = (
        f"{place[0].upper()}{place[1:]} {'needs' if failed else 'holds'} {what}. Intermediates are {size(passing)} of "
        f"the {size(total)} {'needed' if failed else 'at the fullest moment'}."
    )
    severity: Severity = "problem" if failed else "note"
    fix = _fix(evidence, statement)
    return evidence.finding("oversized-temporary", severity, message, fix, device=device, site=site, count=passing)


def _fix(evidence: Evidence, statement: Statement) -> str:
    activity, code = evidence.trace.activity, ast.unparse(statement.node)
    # In-place operations can overwrite what autograd has saved, and `chunked` refuses it.
    has_graph = bool(activity.backwards) or any(call.with_grad and call.nodes for call in activity.calls)
    if operands := _pairwise_operands(statement):
        pair = ", ".join(operands)
        pieces = f" `gpumagic.chunked.cdist({pair})` and `nearest` also work in blocks." * (not has_graph)
        return f"If these are pairwise distances, `torch.cdist({pair})` needs no tensor of all the differences.{pieces}"
    if "softmax" in code and re.search(r"@|matmul|bmm|einsum", code):
        return "If this is attention, `F.scaled_dot_product_attention` never builds the whole matrix of scores."
    if has_graph:
        return "Use a smaller batch, or do this line on a slice at a time under `torch.utils.checkpoint.checkpoint`."
    if rewritten := in_place_form(statement, _tensor_names(evidence)):
        return f"Replace {statement.place()} with `{rewritten}`. If that is not enough, {_CHUNKED}"
    return f"Work in place (`mul_`, `add_`), or on a slice at a time. {_CHUNKED}"


def _tensor_names(evidence: Evidence) -> dict[str, int]:
    """Variables that are floating-point tensors without a graph, and their sizes."""
    holdings = evidence.census.holdings
    return {each.path: each.shown_bytes for each in holdings if each.kind == "tensor" and each.is_plain_float}


def _does_arithmetic(statement: Statement) -> bool:
    """Building a model and moving it makes short-lived tensors too, and no in-place form helps with that."""
    nodes = list(ast.walk(statement.node))
    called = [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]
    if any(re.search(r"(^|\.)([A-Z]\w*[a-z]\w*|from_pretrained|load\w*|deepcopy)$", name) for name in called):
        return False
    operates = (re.fullmatch(r"(torch|F)(\.\w+){1,3}", name) or name.rpartition(".")[2] in _METHODS for name in called)
    return any(isinstance(node, ast.BinOp | ast.Compare | ast.AugAssign) for node in nodes) or any(operates)


def _pairwise_operands(statement: Statement) -> tuple[str, str] | None:
    """The `a` and `b` of `a[:, None] - b[None]`, however the new axes are written."""
    for node in ast.walk(statement.node):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
            left, right = (_NEW_AXIS.fullmatch(ast.unparse(each)) for each in (node.left, node.right))
            if left and (right or isinstance(node.right, ast.Name)):
                return left[1], right[1] if right else ast.unparse(node.right)
    return None
