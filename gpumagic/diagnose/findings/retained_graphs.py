"""graph-retained: a variable keeps the autograd graphs of many passes."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.record.census import Graphs, Holding
from gpumagic.record.report import HOST, Severity
from gpumagic.record.trace import Call
from gpumagic.record.units import listing, plural, size

_VARIABLES = ("tensor", "container", "optimizer", "hooks", "cache", "gradients", "model", "fresh")


@dataclass(frozen=True)
class Age:
    """How one holder's graphs are spread over time."""

    passes: int
    passes_here: int
    """Those that this cell added."""
    steps: int
    """How many of this cell's complete training steps added to them."""
    is_dated: bool
    retained: int = 0
    """How many backward passes with `retain_graph` added to them."""


class KeptGraphs(NamedTuple):
    is_mostly_own: bool


def _leaks(evidence: Evidence) -> list[tuple[Holding, Age]]:
    aged = [
        (holding, _age(evidence, holding.graphs))
        for holding in evidence.census.holdings
        if holding.graphs and holding.kind in _VARIABLES
    ]
    leaks = (pair for pair in aged if _is_leak(evidence, *pair))
    return sorted(leaks, key=lambda pair: (pair[0].kind == "fresh", -pair[1].passes))


def keeper_of_the_lost(evidence: Evidence) -> Holding | None:
    """A leak through nodes that hide what they saved is the likeliest owner of memory that nothing reaches."""
    if evidence.lost:
        for holding, age in _leaks(evidence):
            graphs = holding.graphs
            if graphs and graphs.is_opaque and not graphs.ran_backward and age.passes_here and holding.path[0] != "(":
                return holding
    return None


def graph_retained(evidence: Evidence) -> Iterator[Cause]:
    leaks, adopter = _leaks(evidence), keeper_of_the_lost(evidence)
    while leaks:
        first, age = leaks[0]
        together = [holding for holding, _ in leaks if holding is first or _share_graphs(first, holding)]
        leaks = [pair for pair in leaks if not any(pair[0] is holding for holding in together)]
        growing = {grown.held.holding.path for grown in evidence.grown}
        named = [holding for holding in together if holding.kind != "fresh" and holding.path[0] != "("]
        first = min(named, key=lambda holding: (holding.path not in growing, -holding.attached), default=first)
        if first.path[0] != "(" and first.graphs:
            hidden = evidence.lost if any(holding is adopter for holding in together) else set()
            yield _finding(
                evidence, first, first.graphs, [holding for holding in together if holding is not first], age, hidden
            )


def _age(evidence: Evidence, graphs: Graphs) -> Age:
    trace = evidence.trace
    calls = [call.nodes for call in trace.activity.calls if call.nodes]
    starts = [nodes.start for nodes in calls]

    def run_of(use: int) -> int:
        """A recurrent model uses a weight many times in one call."""
        position = bisect_right(starts, use)
        return starts[position - 1] if position and use in calls[position - 1] else use

    runs = set(map(run_of, graphs.uses))
    if trace.optimizer_steps:
        edges = trace.step_nodes
    else:
        edges = [trace.first_node, *(backward.next_node for backward in trace.activity.backwards)]
    steps = {bisect_right(edges, use) for use in graphs.uses if edges[0] <= use < edges[-1]}
    here = sum(run >= trace.first_node for run in runs)
    undated = sum(not edges[0] <= run < edges[-1] for run in runs)
    if len(steps) == 1 and not undated and not graphs.ran_backward and steps != {len(edges) - 1}:
        return Age(len(runs), here, 0, False)  # An evaluation between two steps.
    ends = [backward.next_node for backward in trace.activity.backwards if backward.keeps_graph]
    retained = {bisect_right(ends, use) for use in graphs.uses if ends and trace.first_node <= use < ends[-1]}
    return Age(len(runs), here, len(steps), undated <= 1, len(retained))


def _is_leak(evidence: Evidence, holding: Holding, age: Age) -> bool:
    graphs = holding.graphs
    if graphs is None:
        return False
    if not graphs.complete and holding.attached >= thresholds.FEWEST_UNDATED_PASSES:
        return True
    ran_out = evidence.shortage is not None and not graphs.ran_backward
    if age.passes < (2 if ran_out and holding.attached > 1 else thresholds.FEWEST_PASSES):
        return False
    if max(age.steps, age.retained) >= thresholds.FEWEST_PASSES:
        return holding.most_items is None or _holds_much(evidence, holding, age)
    unused = {call.start for calls in evidence.unused_calls.values() for call in calls}
    if sum(call.start in unused for call in _calls_behind(evidence, graphs)) >= thresholds.FEWEST_PASSES:
        return True
    if age.is_dated and not ran_out:
        return False
    if graphs.ran_backward:
        return age.passes >= thresholds.FEWEST_UNDATED_PASSES or (holding.attached >= 3 and age.steps == 2)
    # One call of a recurrent model looks like many passes, unless the calls were seen or it was seen to grow.
    was_seen = len(_calls_behind(evidence, graphs)) >= min(age.passes, thresholds.FEWEST_PASSES)
    has_entries = holding.kind == "container" and holding.type_name in ("list", "dict", "defaultdict", "deque")
    is_kept = evidence.grown_at(holding.path) is not None
    return (
        was_seen
        or is_kept
        or (has_entries and holding.attached >= 0.9 * age.passes)
        or (holding.scalars and not age.passes_here)
    )


def _holds_much(evidence: Evidence, holding: Holding, age: Age) -> bool:
    saved = evidence.freed_by([holding]) - holding.storages
    return evidence.main_device(saved)[1] >= age.passes * thresholds.GRAPH_BYTES_PER_PASS


def _calls_behind(evidence: Evidence, graphs: Graphs) -> list[Call]:
    calls = (call for call in evidence.activity.calls if call.nodes)
    return [
        call for call in calls if bisect_left(graphs.uses, call.nodes.start) < bisect_left(graphs.uses, call.nodes.stop)
    ]


def _share_graphs(one: Holding, other: Holding) -> bool:
    if one.graphs is None or other.graphs is None:
        return False
    common = set(one.graphs.uses) & set(other.graphs.uses)
    return 2 * len(common) > max(len(one.graphs.uses), len(other.graphs.uses))


def _is_running_value(evidence: Evidence, holding: Holding, age: Age) -> bool:
    """A running average has one value however long its graph gets, so its own size says nothing."""
    by_step = (grown for grown in evidence.grown if grown.loop.boundary.kind == "step")
    has_grown = any(grown.held.holding.path == holding.path for grown in by_step)
    has_had_time = min(age.steps, evidence.trace.optimizer_steps) >= thresholds.FEWEST_PASSES
    stayed_level = has_had_time and holding.most_items is None and not has_grown
    return holding.kind in ("tensor", "optimizer") or holding.attached < max(age.passes, 1) / 2 or stayed_level


def _finding(
    evidence: Evidence, holding: Holding, graphs: Graphs, others: list[Holding], age: Age, hidden: set[int]
) -> Cause:
    freed = evidence.freed_by([holding, *others]) | hidden
    device, count = evidence.main_device(freed)
    passes = max(age.passes, 1)
    per_pass = thresholds.GRAPH_BYTES_PER_PASS if graphs.ran_backward else thresholds.UNUSED_GRAPH_BYTES_PER_PASS
    saved = evidence.bytes_by_device(freed - holding.storages)[device]
    is_running = _is_running_value(evidence, holding, age)
    piled = saved if is_running else count
    is_heavy = piled >= passes * per_pass and (piled >= thresholds.GRAPH_BYTES or not graphs.ran_backward)
    steps = evidence.steps
    is_by_step = (age.steps >= 2 or steps.kind == "module") and (steps.count or 0) >= age.passes_here // 2
    unit, rounds = ("step", steps.count) if steps.count and is_by_step else ("pass", age.passes_here)
    names = listing([f"`{keeper.path}`" for keeper in (holding, *others) if keeper.path[0] != "("])
    verb = "keep" if " and " in names else "keeps"
    many = f"{'' if graphs.complete else 'at least '}{plural(passes, 'pass', 'passes')}"
    site = evidence.origin(freed)
    severity: Severity = "note"
    if is_heavy:
        message = f"{names} {verb} the autograd graphs of {many} alive, with {size(count)}{evidence.made_on(site)}."
        if unseen := evidence.bytes_by_device(hidden)[device]:
            message += f" Of that, {size(unseen)} is inferred: their C++ nodes do not show what they saved."
        new = evidence.made_here(
            number for number in holding.reach | hidden if evidence.census.storages[number].role != "parameters"
        )
        growth = (
            evidence.growth(device, evidence.bytes_by_device(new)[device], rounds, unit) if age.passes_here else None
        )
        severity = "problem" if age.passes_here >= 2 and not holding.is_full else evidence.severity(device, count)
    else:
        device = HOST
        count = (
            graphs.nodes * thresholds.NODE_BYTES
            + evidence.bytes_by_device(freed - holding.storages if is_running else freed)[HOST]
        )
        released = " Backward has freed their activations." if graphs.ran_backward else ""
        message = f"{names} {verb} the graph nodes of {many}: about {size(count)} of host memory.{released}"
        growth = evidence.growth(
            device, count * age.passes_here // passes, rounds if graphs.complete else age.passes_here, unit
        )
        severity = evidence.severity(device, count)
    if holding.most_items is not None:
        growth = None
    finding = evidence.finding(
        "graph-retained", severity, message, device=device, site=site, holder=holding.path, count=count, growth=growth
    )
    starts = {call.start for call in _calls_behind(evidence, graphs)}
    unused = [calls for calls in evidence.unused_calls.values() if any(call.start in starts for call in calls)]
    details = KeptGraphs(is_heavy and 2 * saved < count)
    return Cause("graphs", finding, site, holding, tuple(call for calls in unused for call in calls), details=details)
