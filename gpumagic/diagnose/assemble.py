"""Find the causes, and put a report together. Each part is guarded, so that a fault in one leaves the rest."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from gpumagic.diagnose import devices, thresholds, training
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.findings import growing_containers, leftovers, whole_gpu
from gpumagic.diagnose.findings.child_processes import child_process, listed_children, loader_workers
from gpumagic.diagnose.findings.contradictions import contradictions
from gpumagic.diagnose.findings.cudnn_benchmark import cudnn_benchmark
from gpumagic.diagnose.findings.dominant_module import dominant_module
from gpumagic.diagnose.findings.freeze_by_hand import freeze_by_hand
from gpumagic.diagnose.findings.freeze_in_forward import freeze_in_forward
from gpumagic.diagnose.findings.garbage_cycles import Garbage, garbage_cycles
from gpumagic.diagnose.findings.host_memory import host_growth, host_memory
from gpumagic.diagnose.findings.needless_graphs import needless_graphs
from gpumagic.diagnose.findings.not_trained import not_trained
from gpumagic.diagnose.findings.nothing_trained import nothing_trained
from gpumagic.diagnose.findings.out_of_memory import caught, out_of_memory
from gpumagic.diagnose.findings.oversized_temporary import oversized_temporary
from gpumagic.diagnose.findings.retained_graphs import graph_retained
from gpumagic.diagnose.findings.second_step import second_step_growth
from gpumagic.diagnose.findings.stale_variables import stale_variables
from gpumagic.diagnose.findings.unreachable import unreachable
from gpumagic.diagnose.findings.unused_gradients import unused_gradients
from gpumagic.diagnose.holder_list import list_holders, list_host_holders
from gpumagic.record.census import Census
from gpumagic.record.gaps import Gaps
from gpumagic.record.report import FORMAT, HOST, Failure, Finding, Holder, Record
from gpumagic.record.trace import Trace

FINDERS = (
    caught,
    freeze_in_forward,
    nothing_trained,
    freeze_by_hand,
    not_trained,
    contradictions,
    whole_gpu.spilled,
    whole_gpu.other_process,
    whole_gpu.private_pools,
    cudnn_benchmark,
    stale_variables,
    graph_retained,
    needless_graphs,
    leftovers.kept_by_ipython,
    leftovers.orphaned_optimizers,
    leftovers.spare_weights,
    leftovers.kept_models,
    growing_containers.pinned_views,
    growing_containers.growing_holders,
    growing_containers.repeated_hooks,
    garbage_cycles,
    unreachable,
    host_memory,
    loader_workers,
    child_process,
    unused_gradients,
    second_step_growth,
    oversized_temporary,
    dominant_module,
    whole_gpu.fragmentation,
    whole_gpu.device_imbalance,
)
"""In order of importance. Of two retention findings about one holder, the first stands."""
RETENTION = ("graph-retained", "tensors-retained", "garbage-cycles", "unused-gradients")
_WASTE = ("graph-retained", "tensors-retained", "garbage-cycles", "stale-variables", "needless-graph")


class Diagnosis(NamedTuple):
    """The record has no findings yet: each cause becomes one when it gets its fix."""

    record: Record
    evidence: Evidence | None
    causes: list[Cause]


def diagnose(trace: Trace, census: Census, gaps: Gaps) -> Diagnosis:
    names = sorted(trace.devices, key=lambda name: (name == HOST, len(name), name))
    entries = {name: devices.plain_device(trace.devices[name]) for name in names}
    holders: tuple[Holder, ...] = ()
    causes: list[Cause] = []
    failure: Failure | None = None
    steps, kind, found = trace.optimizer_steps or None, None, None
    with gaps.guard("who holds the memory"):
        holders = list_holders(census)
    with gaps.guard("the breakdowns and findings"):
        found = evidence = Evidence(trace, census)
        steps, kind = evidence.steps.count, evidence.steps.kind
        for name in names:
            with gaps.guard(f"what the peak on {name} is made of"):
                entries[name] = devices.explained_device(evidence, name, gaps)
        for finder in FINDERS:
            with gaps.guard(f"the check for {finder.__name__.replace('_', ' ')}"):
                causes += finder(evidence)
        for library_object in evidence.library_objects:
            with gaps.guard("what the libraries' settings explain"):
                causes = library_object.explain(evidence, causes)
        causes = _ranked(cause for cause in causes if not _is_beside_the_point(evidence, cause, causes))
        if trace.shortage:
            failure = devices.failure(evidence, trace.shortage)
            causes.insert(0, out_of_memory(evidence, trace.shortage, failure))
    gaps.add(*census.gaps)
    record = Record(
        FORMAT,
        simulated=False,
        steps=steps,
        devices=entries,
        holders=holders,
        findings=(),
        step_kind=kind,
        seconds=trace.seconds,
        error=trace.error,
        cell=trace.cell,
        detail_ended=trace.detail_ended,
        failure=failure,
    )
    with gaps.guard("what was trained"):
        record = replace(record, training=tuple(weight for weight, _ in training.weights(found)) if found else ())
    with gaps.guard("host memory outside tensors"):
        growth = host_growth(found) if found else None
        record = replace(
            record, children=listed_children(trace), host_holders=list_host_holders(census), host_growth=growth
        )
    return Diagnosis(record, found, causes)


def _is_beside_the_point(evidence: Evidence, cause: Cause, causes: list[Cause]) -> bool:
    """A finding only gets in the way when another one says it better, or when another device has run out."""
    finding = cause.finding
    others = [other for other in causes if other.finding.device == cause.finding.device]
    if finding.severity == "note" and finding.code in RETENTION[1:] and _is_trifling(evidence, finding):
        return True
    waste = [other.finding for other in others if other.finding.code in _WASTE]
    if cause.kind == "needless-graph":
        return any(other.kind == "graphs" and cause.calls[0] in other.calls for other in others)
    if cause.kind == "garbage-cycles" and cause.details_as(Garbage).is_from_earlier and not cause.paths:
        return any(other.kind == "stale-variables" for other in others)
    if cause.kind == "stale-variables":
        return any(other.kind == "garbage-cycles" and other.paths for other in others)
    if cause.kind == "unused-gradients":
        return any(other.kind == "unregistered" and other.finding.holder in cause.paths for other in causes)
    if finding.code == "fragmentation":
        return any(finding.severity == "problem" for finding in waste)
    if cause.kind == "orphaned-optimizer":
        return any(other.kind == "stale-variables" and finding.holder in other.paths for other in others)
    if finding.code not in ("dominant-module", "oversized-temporary", "second-step-growth"):
        return False
    if any(other.kind == "cudnn-benchmark" for other in others):
        return True
    wasted = sum(finding.bytes or 0 for finding in waste if finding.code != "garbage-cycles")
    is_the_waste = finding.code == "dominant-module" and 2 * wasted >= (finding.bytes or 0)
    return is_the_waste or (evidence.shortage is not None and finding.device != evidence.shortage.device)


def _is_trifling(evidence: Evidence, finding: Finding) -> bool:
    peak = max((figures.peak or 0 for figures in evidence.trace.devices.values()), default=0)
    least = min(thresholds.NOTEWORTHY_BYTES, thresholds.TRIFLING_SHARE * peak)
    return (finding.bytes or 0) < least and (finding.full_at_step or thresholds.MANY_STEPS) >= thresholds.MANY_STEPS


def _ranked(causes: Iterable[Cause]) -> list[Cause]:
    distinct: dict[object, Cause] = {}
    for cause in causes:
        distinct.setdefault(cause.finding.holder if cause.finding.code in RETENTION else id(cause), cause)
    position = {id(cause): index for index, cause in enumerate(distinct.values())}
    retention = (position[id(cause)] for cause in distinct.values() if cause.finding.code in RETENTION)
    first_retention = min(retention, default=0)

    def importance(cause: Cause) -> tuple[bool, int, int]:
        place = first_retention if cause.finding.code in RETENTION else position[id(cause)]
        return cause.finding.severity != "problem", place, -(cause.finding.bytes or 0)

    listed: Counter[tuple[str, str | None]] = Counter()
    ranked = []
    for cause in sorted(distinct.values(), key=importance):
        listed[key := (cause.finding.code, cause.finding.device)] += 1
        if listed[key] <= thresholds.MOST_OF_A_KIND or cause.finding.severity == "problem":
            ranked.append(cause)
    return ranked
