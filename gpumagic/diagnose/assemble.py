"""Put a report together. Each part is guarded, so that a fault in one leaves the rest."""

from collections import Counter
from collections.abc import Iterable

from gpumagic.diagnose import devices, thresholds
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.findings import (
    cards,
    dominance,
    freezing,
    gradients,
    graphs,
    growing_containers,
    growth,
    leftovers,
    temporaries,
    training,
    transient_graphs,
    unreachable,
)
from gpumagic.diagnose.findings.out_of_memory import out_of_memory
from gpumagic.diagnose.holder_list import list_holders
from gpumagic.record.census import Census
from gpumagic.record.gaps import Gaps
from gpumagic.record.report import FORMAT, HOST, Failure, Finding, Holder, Record
from gpumagic.record.trace import Trace

FINDERS = (
    freezing.freeze_in_forward,
    training.nothing_trained,
    cards.other_process,
    graphs.graph_retained,
    transient_graphs.graphs_that_came_and_went,
    leftovers.kept_by_ipython,
    leftovers.orphaned_optimizers,
    leftovers.spare_weights,
    growing_containers.pinned_views,
    growing_containers.piles,
    growing_containers.growing_tensors,
    unreachable.garbage_cycles,
    unreachable.unreachable,
    gradients.unused_gradients,
    growth.second_step_growth,
    cards.fragmentation,
    temporaries.oversized_temporary,
    dominance.dominant_module,
    cards.device_imbalance,
)
"""In order of importance. Of two retention findings about one holder, the first stands."""
_RETENTION = ("graph-retained", "tensors-retained", "garbage-cycles", "unused-gradients")


def diagnose(trace: Trace, census: Census, gaps: Gaps) -> Record:
    names = sorted(trace.devices, key=lambda name: (name == HOST, len(name), name))
    entries = {name: devices.plain_device(trace.devices[name]) for name in names}
    holders: tuple[Holder, ...] = ()
    findings: list[Finding] = []
    failure: Failure | None = None
    steps, kind = trace.optimizer_steps or None, None
    with gaps.guard("who holds the memory"):
        holders = list_holders(census)
    with gaps.guard("the breakdowns and findings"):
        evidence = Evidence(trace, census)
        steps, kind = evidence.steps.count, evidence.steps.kind
        for name in names:
            with gaps.guard(f"what the peak on {name} is made of"):
                entries[name] = devices.explained_device(evidence, name, gaps)
        for finder in FINDERS:
            with gaps.guard(f"the check for {finder.__name__.replace('_', ' ')}"):
                findings += finder(evidence)
        findings = _ranked(each for each in findings if not _is_beside_the_point(evidence, each, findings))
        if trace.shortage:
            failure = devices.failure(evidence, trace.shortage)
            findings.insert(0, out_of_memory(evidence, trace.shortage, failure, findings))
    gaps.add(*census.gaps)
    facts = (kind, trace.seconds, trace.error, trace.cell, trace.detail_ended, tuple(gaps), failure)
    return Record(FORMAT, False, steps, entries, holders, tuple(findings), *facts, faults=tuple(gaps.faults))


def _is_beside_the_point(evidence: Evidence, finding: Finding, findings: list[Finding]) -> bool:
    """Advice on shaving a peak only gets in the way when another device has run out, or a leak made that peak."""
    if finding.code not in ("dominant-module", "oversized-temporary", "second-step-growth"):
        return False
    leaks = (each for each in findings if each.code in _RETENTION[:2] and each.growth_per_step)
    leaked = sum(each.bytes or 0 for each in leaks if each.device == finding.device)
    is_the_leak = (
        finding.code == "dominant-module" and finding.severity == "note" and 2 * leaked >= (finding.bytes or 0)
    )
    return is_the_leak or (evidence.shortage is not None and finding.device != evidence.shortage.device)


def _ranked(findings: Iterable[Finding]) -> list[Finding]:
    distinct: dict[object, Finding] = {}
    for finding in findings:
        distinct.setdefault(finding.holder if finding.code in _RETENTION else id(finding), finding)
    position = {id(finding): index for index, finding in enumerate(distinct.values())}
    first_retention = min((position[id(each)] for each in distinct.values() if each.code in _RETENTION), default=0)

    def importance(finding: Finding) -> tuple[bool, int, int]:
        is_retention = finding.code in _RETENTION
        return (
            finding.severity != "problem",
            first_retention if is_retention else position[id(finding)],
            -(finding.bytes or 0),
        )

    listed: Counter[str] = Counter()
    ranked = []
    for finding in sorted(distinct.values(), key=importance):
        listed[finding.code] += 1
        if listed[finding.code] <= thresholds.MOST_OF_A_KIND or finding.severity == "problem":
            ranked.append(finding)
    return ranked
