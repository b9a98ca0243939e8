"""out-of-memory: where, when, how much, what filled the device, and the first remedy that is large enough."""

import ast
from collections import Counter
from collections.abc import Sequence

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.findings.dominance import loads, repeated_blocks
from gpumagic.diagnose.program import Statement, calls_in
from gpumagic.record.report import HOST, Failure, Finding
from gpumagic.record.trace import Shortage
from gpumagic.record.units import listing, size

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
_WORDS = {"optimizer": "optimizer state", "other": "other tensors"}
_IN_PLACE = {ast.Add: "add_", ast.Sub: "sub_", ast.Mult: "mul_", ast.Div: "div_"}


def out_of_memory(evidence: Evidence, shortage: Shortage, failure: Failure, causes: Sequence[Finding]) -> Finding:
    site, device = shortage.site, shortage.device
    asked = f"It asked for {size(shortage.requested)}" if shortage.requested else "It asked for more"
    if shortage.limited_to:
        asked += f", and `set_per_process_memory_fraction` limits this process to {size(shortage.limited_to)}"
    elif failure.free is not None:
        asked += f" with {size(failure.free)} free"
    parts = sorted(failure.moment.parts.items(), key=lambda part: -part[1])
    filled = [
        f"{size(count)} of {_WORDS.get(name, name)}"
        for name, count in parts
        if count >= max(1, 0.05 * failure.moment.bytes)
    ]
    held = f" In use: {listing(filled, 6)}." if filled else ""
    holders = _largest_holders(evidence, device)
    named = f" Most is held by {listing([f'`{path}` ({size(count)})' for path, count in holders])}." if holders else ""
    return evidence.finding(
        "out-of-memory",
        "problem",
        f"{headline(evidence, shortage, failure)}. {asked}.{held}{named}",
        _remedy(
            evidence,
            shortage,
            failure,
            [each for each in causes if each.device == device and each.severity == "problem"],
        ),
        device=device,
        site=site,
        step=failure.moment.step,
        holder=holders[0][0] if holders else None,
        count=shortage.requested,
    )


def headline(evidence: Evidence, shortage: Shortage, failure: Failure) -> str:
    phase = {"forward": "forward", "backward": "backward", "optimizer": "the optimizer's update", None: ""}[
        shortage.site.phase
    ]
    when = ", ".join(filter(None, [f"step {failure.moment.step:,}" if failure.moment.step else "", phase]))
    inside = f" of `{failure.module}`" if failure.module and phase == "forward" else ""
    place = evidence.place(shortage.site)
    return (
        f"Out of memory on {shortage.device}{f' in {when}' if when else ''}{inside}{f', at {place}' if place else ''}"
    )


def _largest_holders(evidence: Evidence, device: str) -> list[tuple[str, int]]:
    held: Counter[str] = Counter()
    for number, (holding, _) in evidence.owners.items():
        if (storage := evidence.census.storages[number]).device == device and holding.path[0] != "(":
            held[holding.path] += storage.size
    largest = [
        (path, count) for path, count in held.most_common(3) if count >= thresholds.CULPRIT_SHARE * evidence.in_use
    ]
    return largest if 2 * sum(count for _, count in largest) >= evidence.in_use else []


def _remedy(evidence: Evidence, shortage: Shortage, failure: Failure, causes: Sequence[Finding]) -> str:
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
        statement and _copy_in_pieces(evidence, statement, shortage.device),
        None if is_hopeless else _unused_variable(evidence, shortage),
        _needless_graph(evidence, failure),
        *(by_code.get(code) for code in _CAUSES[_CAUSES.index("oversized-temporary") :]),
        _recompute(evidence),
    ]
    return next(filter(None, remedies), None) or _smaller(evidence, shortage, failure, is_hopeless)


def _copy_in_pieces(evidence: Evidence, statement: Statement, device: str) -> str | None:
    """`a += b.to(a.device)` needs room for a whole copy of `b`."""
    node = statement.node
    value = getattr(node, "value", None)
    if isinstance(node, ast.AugAssign):
        target, method, operand = node.target, _IN_PLACE.get(type(node.op)), node.value
    elif (
        isinstance(node, ast.Assign)
        and isinstance(value, ast.BinOp)
        and ast.unparse(node.targets[0]) == ast.unparse(value.left)
    ):
        target, method, operand = value.left, _IN_PLACE.get(type(value.op)), value.right  # type: ignore[assignment]
    elif (
        isinstance(value, ast.Call)
        and isinstance(value.func, ast.Attribute)
        and len(value.args) == 1
        and not value.keywords
    ):
        target, method, operand = value.func.value, value.func.attr, value.args[0]  # type: ignore[assignment]
    else:
        return None
    is_copy = isinstance(operand, ast.Call) and operand in calls_in(operand, "to", "cuda", "cpu")
    if not is_copy or method not in _IN_PLACE.values():
        return None
    source = statement.code(operand.func.value)  # type: ignore[attr-defined]
    if any(
        each.path == source and (each.attached or device in evidence.bytes_by_device(each.storages))
        for each in evidence.census.holdings
    ):
        return None
    operands = f"{statement.code(target)}, {source}"
    call = f"add_({operands})" if method == "add_" else f"apply_(torch.Tensor.{method}, {operands})"
    return (
        f"Replace {statement.place()} with `import gpumagic; gpumagic.chunked.{call}`, which copies a piece at a time."
    )


def _unused_variable(evidence: Evidence, shortage: Shortage) -> str | None:
    """A large variable from earlier that this cell, and the code it ran, never mention."""
    idle: dict[str, int] = {}
    for root in dict.fromkeys(each.root for each in evidence.census.holdings if each.root.isidentifier()):
        holdings = [each for each in evidence.census.holdings if each.root == root]
        if (
            evidence.main_device(s for each in holdings for s in each.reach)[1]
            < thresholds.CULPRIT_SHARE * evidence.demand
        ):
            continue
        aliases = {alias.partition(".")[0].partition("[")[0] for each in holdings for alias in each.aliases}
        was_called = any(name.path == root for name in evidence.trace.activity.modules)
        if not was_called and not any(map(evidence.program.mentions, {root, *aliases})) and holdings[0].kind != "fresh":
            idle[" ".join([root, *sorted(aliases)])] = evidence.bytes_by_device(evidence.freed_by(holdings))[
                shortage.device
            ]
    chosen: list[str] = []
    for names in sorted(idle, key=idle.__getitem__, reverse=True):
        chosen.append(names)
        if (freed := sum(idle[each] for each in chosen)) >= max(
            evidence.shortfall, thresholds.CULPRIT_SHARE * evidence.demand
        ):
            return (
                f"Run `%gpufree {' '.join(chosen)}` first, if you are done with that: this cell does not use its "
                f"{size(freed)}."
            )
    return None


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
        return (
            "The batch is not the cause. Pass `foreach=False` to the optimizer, so that it updates one tensor at a "
            "time; `%freeze` what need not learn; or use an optimizer with less state."
        )
    if weights >= 0.8 * evidence.demand:
        move = "" if shortage.device == HOST else " `%offload` a part to the CPU,"
        return f"The model itself nearly fills the device. `%freeze` what need not learn,{move} or load it in bfloat16."
    if shortage.site.phase is not None:
        return (
            "Use a smaller batch, and accumulate gradients to make up for it. `%%gpufit` finds the largest that fits."
        )
    whole = "This one tensor is larger than the device: check its shape. " if is_hopeless else ""
    return f"{whole}Make it smaller, or work in pieces: `gpumagic.chunked` has `add_`, `apply_`, `cdist` and `nearest`."
