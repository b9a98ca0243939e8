"""graph-retained: a variable keeps the autograd graphs of many passes."""

import ast
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

from gpumagic.diagnose import keeping, thresholds
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.program import Statement, as_receiver, names_in
from gpumagic.record.census import Graphs, Holding
from gpumagic.record.report import HOST, Finding, Severity
from gpumagic.record.trace import Site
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


def _leaks(evidence: Evidence) -> list[tuple[Holding, Age]]:
    aged = [
        (each, _age(evidence, each.graphs))
        for each in evidence.census.holdings
        if each.graphs and each.kind in _VARIABLES
    ]
    leaks = (pair for pair in aged if _is_leak(evidence, *pair))
    return sorted(leaks, key=lambda pair: (pair[0].kind == "fresh", -pair[1].passes))


def keeper_of_the_lost(evidence: Evidence) -> Holding | None:
    """A leak through nodes that hide what they saved is the likeliest owner of memory that nothing reaches."""
    for holding, age in _leaks(evidence) if evidence.lost else ():
        graphs = holding.graphs
        if graphs and graphs.is_opaque and not graphs.ran_backward and age.passes_here and holding.path[0] != "(":
            return holding
    return None


def graph_retained(evidence: Evidence) -> Iterator[Finding]:
    leaks, adopter = _leaks(evidence), keeper_of_the_lost(evidence)
    while leaks:
        first, age = leaks[0]
        together = [holding for holding, _ in leaks if holding is first or _share_graphs(first, holding)]
        leaks = [pair for pair in leaks if not any(pair[0] is holding for holding in together)]
        keepers = [holding for holding in together if keeping.find_keeper(evidence.program, holding)]
        first = next((holding for holding in keepers if holding.kind != "fresh"), first)
        if first.path[0] != "(" and first.graphs:
            hidden = evidence.lost if any(each is adopter for each in together) else set()
            yield _finding(evidence, first, first.graphs, [each for each in together if each is not first], age, hidden)


def _age(evidence: Evidence, graphs: Graphs) -> Age:
    trace = evidence.trace
    calls = [call.nodes for call in trace.activity.calls if call.nodes]
    starts = [nodes.start for nodes in calls]

    def run_of(use: int) -> int:
        """A recurrent model uses a weight many times in one call."""
        position = bisect_right(starts, use)
        return starts[position - 1] if position and use in calls[position - 1] else use

    runs = set(map(run_of, graphs.uses))
    edges = (
        trace.step_nodes
        if trace.optimizer_steps
        else [trace.first_node, *(b.next_node for b in trace.activity.backwards)]
    )
    steps = {bisect_right(edges, use) for use in graphs.uses if edges[0] <= use < edges[-1]}
    here = sum(run >= trace.first_node for run in runs)
    undated = sum(not edges[0] <= run < edges[-1] for run in runs)
    if len(steps) == 1 and not undated and not graphs.ran_backward and steps != {len(edges) - 1}:
        return Age(len(runs), here, 0, False)  # An evaluation between two steps.
    return Age(len(runs), here, len(steps), undated <= 1)


def _is_leak(evidence: Evidence, holding: Holding, age: Age) -> bool:
    graphs = holding.graphs
    if graphs is None:
        return False
    if not graphs.complete and holding.attached >= thresholds.FEWEST_UNDATED_PASSES:
        return True
    ran_out = evidence.shortage is not None and not graphs.ran_backward
    if age.passes < (2 if ran_out and holding.attached > 1 else thresholds.FEWEST_PASSES):
        return False
    if age.steps >= thresholds.FEWEST_PASSES:
        return holding.most_items is None or _holds_much(evidence, holding, age)
    if age.is_dated and not ran_out:
        return False
    if graphs.ran_backward:
        return age.passes >= thresholds.FEWEST_UNDATED_PASSES or (holding.attached >= 3 and age.steps == 2)
    if _awaits_backward(evidence, holding):
        return ran_out
    # One call of a recurrent model looks like many passes, unless the calls were seen or the source shows a loop.
    was_seen = (
        age.passes_here == age.passes and evidence.trace.detail_ended is None and bool(evidence.trace.activity.calls)
    )
    has_entries = holding.kind == "container" and holding.type_name in ("list", "dict", "defaultdict", "deque")
    is_kept = keeping.find_keeper(evidence.program, holding) is not None
    return (
        was_seen
        or is_kept
        or (has_entries and holding.attached >= age.passes)
        or (holding.scalars and not age.passes_here)
    )


def _holds_much(evidence: Evidence, holding: Holding, age: Age) -> bool:
    saved = evidence.freed_by([holding]) - holding.storages
    return evidence.main_device(saved)[1] >= age.passes * thresholds.GRAPH_BYTES_PER_PASS


def _awaits_backward(evidence: Evidence, holding: Holding) -> bool:
    return any(holding.root in names_in(call.func) for _, call in evidence.program.calls("backward"))


def _share_graphs(one: Holding, other: Holding) -> bool:
    if one.graphs is None or other.graphs is None:
        return False
    common = set(one.graphs.uses) & set(other.graphs.uses)
    return 2 * len(common) > max(len(one.graphs.uses), len(other.graphs.uses))


def _finding(
    evidence: Evidence, holding: Holding, graphs: Graphs, others: list[Holding], age: Age, hidden: set[int]
) -> Finding:
    freed = evidence.freed_by([holding, *others]) | hidden
    device, count = evidence.main_device(freed)
    passes = max(age.passes, 1)
    per_pass = thresholds.GRAPH_BYTES_PER_PASS if graphs.ran_backward else thresholds.UNUSED_GRAPH_BYTES_PER_PASS
    saved = evidence.bytes_by_device(freed - holding.storages)[device]
    keeper = keeping.closure_return(evidence.program) if holding.kind == "optimizer" else None
    keeper = keeper or keeping.find_keeper(evidence.program, holding)
    # A running average has one value however long its graph gets, so its own size says nothing.
    is_running = holding.kind in ("tensor", "optimizer") or (
        keeper and any(holding.root in names_in(v) for v in keeper.values)
    )
    piled = saved if is_running else count
    is_heavy = piled >= passes * per_pass and (piled >= thresholds.GRAPH_BYTES or not graphs.ran_backward)
    unit, rounds = ("pass", age.passes_here)
    if (
        evidence.steps.count
        and (age.steps >= 2 or evidence.steps.kind == "module")
        and evidence.steps.count >= age.passes_here // 2
    ):
        unit, rounds = "step", evidence.steps.count
    names = listing([f"`{each.path}`" for each in (holding, *others) if each.path[0] != "("])
    verb = "keep" if " and " in names else "keeps"
    many = f"{'' if graphs.complete else 'at least '}{plural(passes, 'pass', 'passes')}"
    site = evidence.origin(freed)
    severity: Severity = "note"
    if is_heavy:
        what = "activations" if 2 * saved >= count and graphs.saves_tensors and not graphs.ran_backward else "tensors"
        message = (
            f"{names} {verb} the autograd graphs of {many} alive, with {size(count)} of {what}{evidence.made_on(site)}."
        )
        if unseen := evidence.bytes_by_device(hidden)[device]:
            message += f" Of that, {size(unseen)} is inferred: their C++ nodes do not show what they saved."
        new = evidence.made_here(s for s in holding.reach | hidden if evidence.census.storages[s].role != "parameters")
        growth = (
            evidence.growth(device, evidence.bytes_by_device(new)[device], rounds, unit) if age.passes_here else None
        )
        severity = "problem" if age.passes_here >= 2 and not holding.is_full else evidence.severity(device, count)
    else:
        device, count = (
            HOST,
            graphs.nodes * thresholds.NODE_BYTES
            + evidence.bytes_by_device(freed - holding.storages if is_running else freed)[HOST],
        )
        released = " Backward has freed their activations." if graphs.ran_backward else ""
        message = f"{names} {verb} the graph nodes of {many}: about {size(count)} of host memory.{released}"
        growth = evidence.growth(
            device, count * age.passes_here // passes, rounds if graphs.complete else age.passes_here, unit
        )
        site, severity = keeper.site if keeper else site, evidence.severity(device, count)
    if holding.kind == "optimizer" and keeper:
        site = keeper.site
        message += f" The graphs come in through `{keeper.statement.source.text}` on {keeper.statement.place()}."
    fix = _fix(evidence, holding, graphs, keeper, site, mostly_own=is_heavy and 2 * saved < count)
    growth = growth if holding.most_items is None else None
    return evidence.finding(
        "graph-retained",
        severity,
        message,
        fix,
        device=device,
        site=site,
        holder=holding.path,
        count=count,
        growth=growth,
    )


def _fix(
    evidence: Evidence,
    holding: Holding,
    graphs: Graphs,
    keeper: keeping.Keeper | None,
    site: Site | None,
    mostly_own: bool,
) -> str:
    name = holding.path
    if not graphs.ran_backward and _awaits_backward(evidence, holding):
        return (
            f"Call `backward()` on each part as it is made, instead of once on `{name}`. The gradients add up the same."
        )
    if mostly_own and holding.kind != "tensor":
        return (
            f"Keep less in `{name}`: reduce each tensor to what you need and `.detach()` it, or empty it after each "
            "use."
        )
    if holding.kind == "gradients":
        return "Use `torch.autograd.grad(..., create_graph=True)` instead of `backward(create_graph=True)`."
    detach = _detach_fix(evidence, holding, keeper)
    statement = keeper.statement if keeper and keeper.statement.loops else evidence.program.in_cell(site and site.line)
    loop = keeping.idle_loop(statement) if statement and not graphs.ran_backward else None
    if statement and loop and _needs_no_gradients(evidence, statement, loop, has_alternative=bool(detach)):
        return f"Put the loop on {statement.place(loop.lineno)} under `with torch.no_grad():`. It needs no gradients."
    if detach:
        return detach
    if holding.kind == "optimizer":
        return f"Decorate `{holding.type_name}.step` with `@torch.no_grad()`, and detach what it stores."
    if not graphs.ran_backward:
        return f"Compute what goes into `{name}` under `with torch.no_grad():`, or `.detach()` it first."
    example = f", such as `{holding.example}`," if holding.example != name else ""
    return f"Call `.detach()` on each tensor{example} before it goes into `{name}`."


def _needs_no_gradients(evidence: Evidence, statement: Statement, loop: ast.stmt, has_alternative: bool) -> bool:
    """A function that the loop calls may run backward, which only the tracer can tell."""
    lines = range(loop.lineno, (loop.end_lineno or loop.lineno) + 1)
    sites = evidence.trace.activity.sites
    seen = [site for site in sites if site.line in lines] if statement.in_cell else sites
    return not any(site.phase == "backward" for site in seen) if seen else not has_alternative


def _detach_fix(evidence: Evidence, holding: Holding, keeper: keeping.Keeper | None) -> str | None:
    if keeper is None:
        return None
    statement, name = keeper.statement, holding.path
    if keeper.feeds_itself:
        if not name.isidentifier():
            return None
        value = (
            f"{name}.detach()" if holding.kind == "tensor" else f"{holding.type_name}(part.detach() for part in {name})"
        )
        last = (
            max(getattr(loop, "end_lineno", 0) for loop in statement.loops) if statement.loops else statement.last_line
        )
        return f"Add `{name} = {value}` after {statement.place(last)}."
    if holding.kind == "optimizer":
        code: str | None = (
            f"return {as_receiver(statement, keeper.values[0])}.detach()"
            if statement.source.text.startswith("return")
            else None
        )
    else:
        suspects = [each.root for each in evidence.census.holdings if each.attached or each.kind == "model"]
        code = keeping.with_method(keeper, holding, "detach()", suspects)
    number = " For a plain number, use `.item()` instead." if holding.scalars else ""
    return code and f"Replace {statement.place()} with `{code}`.{number}"
