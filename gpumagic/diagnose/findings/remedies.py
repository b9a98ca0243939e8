"""The first remedy for an out-of-memory error that is large enough."""

import ast
import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.findings.copies import copy_in_pieces, weights_on_the_host
from gpumagic.diagnose.findings.dominance import loads, repeated_blocks
from gpumagic.diagnose.program import Statement, assigned_names, calls_in, names_in
from gpumagic.record.census import Holding, as_typed
from gpumagic.record.report import HOST, Failure, Finding
from gpumagic.record.trace import Shortage
from gpumagic.record.units import MiB, size

_CAUSES = (
    "graph-retained",
    "tensors-retained",
    "garbage-cycles",
    "other-process",
    "second-step-growth",
    "fragmentation",
    "unused-gradients",
    "oversized-temporary",
    "dominant-module",
)
"""In the order in which their fixes are offered: those that cost nothing come first."""


def remedy(evidence: Evidence, shortage: Shortage, failure: Failure, causes: Sequence[Finding]) -> str:
    if shortage.limited_to and shortage.free and shortage.free >= (shortage.requested or 0):
        return "Raise the limit with `torch.cuda.set_per_process_memory_fraction(1.0)`: the card itself has room."
    figures = evidence.trace.devices.get(shortage.device)
    is_hopeless = bool(figures and figures.capacity and (shortage.requested or 0) > figures.capacity)
    enough = [
        each
        for each in causes
        if (each.bytes or 0) >= evidence.shortfall
        or each.code in ("second-step-growth", "dominant-module", "oversized-temporary")
    ]
    by_code = {each.code: each.fix for each in enough[::-1]}
    statement = evidence.program.at(shortage.site.file, shortage.site.file_line)
    remedies = [
        *(by_code.get(code) for code in _CAUSES[: _CAUSES.index("oversized-temporary")] if not is_hopeless),
        statement and copy_in_pieces(evidence, statement, shortage),
        statement and weights_on_the_host(evidence, statement, shortage),
        statement and _broadcast(evidence, statement, shortage),
        None if is_hopeless else _unused_variables(evidence, shortage),
        _needless_graph(evidence, failure),
        *(by_code.get(code) for code in _CAUSES[_CAUSES.index("oversized-temporary") :]),
        _recompute(evidence),
    ]
    return next(filter(None, remedies), None) or _smaller(evidence, shortage, failure, is_hopeless)


def _broadcast(evidence: Evidence, statement: Statement, shortage: Shortage) -> str | None:
    """A column against a row: the request is as large as every pair of two variables' elements."""
    sizes = {as_typed(each.path): each.shown_bytes for each in evidence.census.holdings if each.kind == "tensor"}
    for node in ast.walk(statement.node):
        is_elementwise = isinstance(node, ast.BinOp) and not isinstance(node.op, ast.MatMult)
        is_loss = isinstance(node, ast.Call) and re.search(r"loss|criterion", ast.unparse(node.func))
        operands = (each.id for each in ast.iter_child_nodes(node) if isinstance(each, ast.Name) and each.id in sizes)
        for a, b in itertools.combinations(operands, 2) if is_elementwise or is_loss else ():
            pairs = (sizes[a] * sizes[b] // width for width in (2, 4, 8))
            if any(
                0 <= (shortage.requested or 0) - count <= max(2 * MiB, count // 100) < count // 8 for count in pairs
            ):
                pair_up = f" If they should pair up, use `{a}.view_as({b})`." * (sizes[a] == sizes[b])
                return (
                    f"Check the shapes of `{a}` and `{b}`: they broadcast, so that every element of one meets every "
                    f"element of the other.{pair_up} If that is meant, take a slice of `{a}` at a time."
                )
    return None


def _unused_variables(evidence: Evidence, shortage: Shortage) -> str | None:
    """Large variables from earlier, that this cell never reads."""
    by_root: defaultdict[str, list[Holding]] = defaultdict(list)
    for holding in evidence.census.holdings:
        by_root[holding.root].append(holding)
    sizes = {
        root: evidence.bytes_by_device({storage for each in holdings for storage in each.reach})[shortage.device]
        for root, holdings in by_root.items()
        if root.isidentifier() and holdings[0].kind != "fresh"
    }
    least = thresholds.CULPRIT_SHARE * evidence.demand
    chosen: dict[str, None] = {}
    for root in sorted((root for root in sizes if sizes[root] >= least), key=sizes.__getitem__, reverse=True):
        aliases = sorted({re.split(r"[.\[]", alias)[0] for each in by_root[root] for alias in each.aliases})
        if not all(_is_unread(evidence, name, shortage.site.line) for name in (root, *aliases)):
            continue
        chosen |= dict.fromkeys([root, *aliases])
        freed = evidence.freed_by([each for name in chosen for each in by_root.get(name, ())])
        if (count := evidence.bytes_by_device(freed)[shortage.device]) >= max(evidence.shortfall, least):
            run = f"Run `%gpufree {' '.join(chosen)}` first"
            if all(map(evidence.program.mentions, chosen)):
                return f"{run}. The old {size(count)} stays alive until this cell has built what replaces it."
            return f"{run}, if you are done with that: this cell does not use its {size(count)}."
    return None


def _is_unread(evidence: Evidence, name: str, failed_line: int | None) -> bool:
    """It is never mentioned, or only given a new value, which the failure prevented."""
    program = evidence.program
    if any(module.path == name for module in evidence.trace.activity.modules):
        return False
    uses = [each for each in program.simple if name in names_in(each.node)]
    if not uses:
        return not program.mentions(name)
    node = uses[0].node
    is_replaced = isinstance(node, ast.Assign) and name in assigned_names(node) and name not in names_in(node.value)
    is_pending = failed_line is not None and uses[0].last_line >= failed_line and not uses[0].loops
    return is_replaced and is_pending and all(each.in_cell for each in uses)


def _needless_graph(evidence: Evidence, failure: Failure) -> str | None:
    """A model called with autograd on, by code in which nothing ever calls backward."""
    program, trace = evidence.program, evidence.trace
    statement = program.in_cell(failure.moment.line)
    is_training = (
        trace.activity.backwards
        or trace.optimizer_steps
        or any(calls_in(each.node, "backward", "grad", "step", "fit", "train") for each in program.statements)
    )
    is_direct = failure.moment.phase == "forward" and all(
        site.line == site.file_line or site.phase for site in trace.activity.sites
    )
    if (
        statement is None
        or is_training
        or not is_direct
        or failure.moment.parts.activations < max(1, evidence.shortfall)
    ):
        return None
    return f"Put {statement.place()} under `with torch.no_grad():`, if you will not call backward on its result."


def _recompute(evidence: Evidence) -> str | None:
    names, instant = evidence.trace.activity.modules, evidence.refused
    saved = [entry for entry in instant.blocks if entry[1] == "activations"] if instant else []
    if 2 * sum(block.size for block, _ in saved) < evidence.demand:
        return None
    pattern = repeated_blocks(names, loads(names, saved))
    return pattern and (
        f"Run `%recompute {pattern}` first. It keeps fewer activations, and the results are the same. If that is "
        "not enough, `%%gpufit` finds the largest batch."
    )


def _smaller(evidence: Evidence, shortage: Shortage, failure: Failure, is_hopeless: bool) -> str:
    parts = failure.moment.parts
    weights = parts.parameters + parts.gradients + parts.optimizer
    if shortage.site.phase == "optimizer":
        lighter = "`%freeze` what need not learn, or use an optimizer with less state (Adafactor, or plain SGD)"
        # One tensor at a time still needs three temporaries: two of its own, and one left from the last.
        if parts.temporaries >= 3 * (shortage.requested or 0) > 0 and shortage.device != HOST:
            return (
                "The batch is not the cause. Pass `foreach=False` to the optimizer, so that it updates one tensor at "
                f"a time. Or {lighter}."
            )
        return f"The batch is not the cause: the optimizer's state does not fit beside the weights. So {lighter}."
    if weights >= 0.8 * evidence.demand:
        move = "" if shortage.device == HOST else " `%offload` a part to the CPU,"
        return f"The model itself nearly fills the device. `%freeze` what need not learn,{move} or load it in bfloat16."
    if shortage.site.phase is not None:
        smaller = (
            "Use a smaller batch, and accumulate gradients to make up for it. `%%gpufit` finds the largest that fits."
        )
        if _has_fitted_before(evidence, shortage, failure):
            return (
                f"The same line fitted in earlier steps, so look for what is larger in step {failure.moment.step:,}, "
                "such as a long sequence. Cap or split such batches."
            )
        data = _resident_data(evidence, shortage.device)
        return f"{smaller} Or keep `{data}` on the CPU, and move one batch at a time." if data else smaller
    whole = "This one tensor is larger than the device: check its shape. " if is_hopeless else ""
    return f"{whole}Make it smaller, or work in pieces: `gpumagic.chunked` has `add_`, `apply_`, `cdist` and `nearest`."


def _has_fitted_before(evidence: Evidence, shortage: Shortage, failure: Failure) -> bool:
    """The first steps ran the same line, and never asked for nearly as much."""
    history = evidence.histories.get(shortage.device)
    if history is None or evidence.trace.detail_ended is None or evidence.refused or not failure.moment.step:
        return False
    largest = max(
        (block.size for block in history.blocks if block.site and block.site[:3] == shortage.site[:3]), default=0
    )
    return 0 < 1.2 * largest < (shortage.requested or 0) - 20 * MiB


def _resident_data(evidence: Evidence, device: str) -> str | None:
    """A variable from before the cell that takes most of a card."""
    for holding in evidence.census.holdings if device != HOST else ():
        is_data = holding.kind in ("tensor", "container") and not holding.attached
        if is_data and 2 * evidence.bytes_by_device(holding.storages)[device] > evidence.demand:
            return None if evidence.made_here(holding.storages) else holding.path
    return None
