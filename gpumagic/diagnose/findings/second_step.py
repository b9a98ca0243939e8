"""second-step-growth: step 2 needs more than step 1, because of what step 1 left behind."""

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.program import Statement
from gpumagic.diagnose.timeline import Instant, MemoryHistory
from gpumagic.record.names import assigned_names, names_in
from gpumagic.record.report import HOST
from gpumagic.record.trace import BEFORE, Block
from gpumagic.record.units import listing, size


@dataclass(frozen=True)
class Carried:
    """What step 1 made and step 2 still has at its critical instant."""

    state: int
    gradients: int
    variables: Counter[str]

    @property
    def total(self) -> int:
        return self.state + self.gradients + self.variables.total()


class SecondStep(NamedTuple):
    carried: "Carried"
    assignments: dict[str, Statement]
    excess: int | None
    first: Instant | None


def second_step_growth(evidence: Evidence) -> Iterator[Cause]:
    steps = evidence.steps
    starts_at = 1 if steps.kind == "module" else 0
    if steps.are_micro_batches or steps.are_parts_of_a_round or len(steps.times) <= starts_at:
        return
    if any(pause.start < steps.times[: starts_at + 2][-1] for pause in evidence.activity.pauses):
        return
    for device, history in evidence.histories.items():
        # For module calls, `times` has beginnings, and a step's inputs are made just before it begins.
        boundary = steps.times[starts_at]
        end = steps.times[starts_at + 1] if len(steps.times) > starts_at + 1 else evidence.activity.end
        failed = evidence.ran_out(device)
        if (failed and evidence.failed_step != 2) or (not failed and len(steps.times) < 2):
            continue
        first = history.fullest_between(BEFORE, boundary)
        second = evidence.refused if failed else history.fullest_between(boundary, end)
        if first is None or second is None:
            continue
        carried = _carried(evidence, device, second, boundary)
        least = thresholds.GROWTH_SHARE * first.bytes
        if failed and carried.total and carried.total >= min(least, evidence.shortfall):
            yield _finding(evidence, device, history, second, carried, boundary)
        elif not failed and min(second.bytes - first.bytes, carried.total) >= max(least, thresholds.NOTEWORTHY_BYTES):
            yield _finding(evidence, device, history, second, carried, boundary, second.bytes - first.bytes)


def _carried(evidence: Evidence, device: str, instant: Instant, boundary: int) -> Carried:
    activity = evidence.activity
    began = min(
        [call.start for call in activity.calls] + [backward.start for backward in activity.backwards], default=BEFORE
    )
    backward_began = min(
        (backward.start for backward in activity.backwards if backward.start > boundary), default=instant.time + 1
    )
    names = _names_by_address(evidence, device)
    state = gradients = 0
    variables: Counter[str] = Counter()
    for block, category in instant.blocks:
        if not began <= block.born <= boundary or block.born == BEFORE:
            continue
        if category == "optimizer":
            state += block.size
        elif category == "gradients":  # Once backward is under way, step 1 had them too.
            if instant.time < backward_began or _is_early_in_backward(evidence, instant):
                gradients += block.size
        elif category != "parameters" and (name := names.get(block.address or 0) or _assigned_name(evidence, block)):
            variables[name] += block.size
    return Carried(state, gradients, variables)


def _is_early_in_backward(evidence: Evidence, instant: Instant) -> bool:
    return (
        instant.site is not None
        and instant.site.phase == "backward"
        and any(c == "activations" for _, c in instant.blocks)
    )


def _names_by_address(evidence: Evidence, device: str) -> dict[int, str]:
    """Right after a failure the variables are as they were, so the census names the blocks."""
    owners = evidence.owners.items() if evidence.ran_out(device) else ()
    storages = evidence.census.storages
    return {
        storages[number].address: holding.root
        for number, (holding, _) in owners
        if storages[number].device == device and holding.root[0] != "("
    }


def _assigned_name(evidence: Evidence, block: Block) -> str | None:
    statement = evidence.program.in_cell(block.site.line) if block.site and evidence.shortage is None else None
    is_replaced = block.freed <= evidence.activity.end
    names = assigned_names(statement.node) if statement and statement.loops and is_replaced else []
    return names[0] if len(names) == 1 else None


def _finding(
    evidence: Evidence,
    device: str,
    history: MemoryHistory,
    instant: Instant,
    carried: Carried,
    boundary: int,
    rise: int | None = None,
) -> Cause:
    large = [name for name, count in carried.variables.most_common() if count >= 0.05 * carried.total]
    assignments = {name: found for name in large if (found := _assignment(evidence, name))}
    causes = [
        (carried.state, "optimizer state (made by the first step)"),
        (carried.gradients, "gradients kept from step 1"),
    ]
    for name in large:
        until = f" (alive until {assignments[name].place()} replaces it)" if name in assignments else ""
        causes.append((carried.variables[name], f"`{name}` from step 1{until}"))
    blamed = [
        f"{size(count)} of {what}" for count, what in sorted(causes, reverse=True) if count >= 0.05 * carried.total
    ]
    if rise is None:
        opening = "Step 1 fitted. Step 2 also carries"
    else:
        opening = f"Step 2 peaks {size(rise)} higher than step 1, and carries"
    cache = "" if device == HOST else " `empty_cache()` cannot help: this memory is in use."
    first = history.fullest_between(BEFORE, _end_of_backward(evidence, boundary))
    details = SecondStep(carried, assignments, _excess(evidence, first, carried), first)
    holder = large[0] if large and carried.variables[large[0]] >= max(carried.state, carried.gradients) else None
    finding = evidence.finding(
        "second-step-growth",
        "problem" if evidence.is_short(device) else "note",
        f"{opening} {listing(blamed)}.{cache}",
        device=device,
        site=evidence.shortage.site if rise is None and evidence.shortage else instant.site,
        step=2,
        holder=holder,
        count=carried.total,
    )
    return Cause("second-step-growth", finding, details=details)


def _excess(evidence: Evidence, first: Instant | None, carried: Carried) -> int | None:
    """How much more than the GPU has step 2 would need to finish. But for what it carries, it repeats step 1."""
    shortage = evidence.shortage
    if shortage is None or shortage.free is None or shortage.reserved is None:
        return None
    room = min(shortage.reserved + shortage.free, shortage.limited_to or shortage.reserved + shortage.free)
    return max((first.bytes if first else 0) + carried.total, evidence.demand) - room


def cannot_fit_step_2(evidence: Evidence) -> bool:
    """Whether step 2 would run out of memory even with none lost to fragmentation."""
    if evidence.shortage is None or evidence.failed_step != 2 or evidence.refused is None:
        return False
    device, boundary = evidence.shortage.device, evidence.steps.times[evidence.steps.kind == "module"]
    first = evidence.histories[device].fullest_between(BEFORE, _end_of_backward(evidence, boundary))
    carried = _carried(evidence, device, evidence.refused, boundary)
    return (_excess(evidence, first, carried) or 0) > carried.variables.total() + carried.gradients


def _end_of_backward(evidence: Evidence, boundary: int) -> int:
    return max((backward.end for backward in evidence.activity.backwards if backward.end <= boundary), default=boundary)


def _assignment(evidence: Evidence, name: str) -> Statement | None:
    """Where a loop gives the variable a new value without reading the old one."""
    uses = [statement for statement in evidence.program.simple if statement.loops and name in names_in(statement.node)]
    first = uses[0] if uses else None
    if first and isinstance(first.node, ast.Assign) and name in assigned_names(first.node):
        return first if name not in names_in(first.node.value) else None
    return None
