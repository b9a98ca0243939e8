"""needless-graph: a model ran with autograd on, and no backward pass used its graph."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.categories import span_at
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.record.report import Severity
from gpumagic.record.trace import Block, Call
from gpumagic.record.units import plural, size


def needless_graphs(evidence: Evidence) -> Iterator[Cause]:
    calls = evidence.activity.calls
    for device, history in evidence.histories.items():
        saved: defaultdict[int, list[Block]] = defaultdict(list)
        if evidence.unused_calls:
            for block in history.blocks:
                call = span_at(calls, block.born) if block.site and not block.label else None
                if call and (block.freed > call.end or evidence.was_interrupted(call, block.freed)):
                    saved[call.start].append(block)
        for group in evidence.unused_calls.values():
            graphs = [_without_output(call, saved[call.start]) for call in group]
            if _is_certain(evidence, group, graphs):
                yield from _cause(evidence, device, group, graphs)


def _without_output(call: Call, blocks: list[Block]) -> list[Block]:
    """That is made with or without a graph."""
    output = next((block for block in blocks[::-1] if call.output and block.size >= call.output.bytes), None)
    return [block for block in blocks if block is not output]


def _is_certain(evidence: Evidence, group: Sequence[Call], graphs: list[list[Block]]) -> bool:
    """A graph that is still alive may yet be used, unless the model was switched from training to evaluation."""
    activity = evidence.activity
    trained = (call for call in activity.calls if call.start in activity.used and call.training)
    if not group[0].training and any(call.module == group[0].module for call in trained):
        return True
    return any(blocks and all(evidence.was_seen_freed(block) for block in blocks) for blocks in graphs)


def _cause(evidence: Evidence, device: str, group: Sequence[Call], graphs: list[list[Block]]) -> Iterator[Cause]:
    peak = evidence.histories[device].peak
    # The fullest moment of these graphs is the end of one of their calls.
    moments = [min(call.end, evidence.shortage.time) if evidence.shortage else call.end for call in group]
    count, passes = max(
        (
            sum(
                sizes := [sum(block.size for block in blocks if block.born <= time <= block.freed) for blocks in graphs]
            ),
            sum(map(bool, sizes)),
        )
        for time in (moments[:100] + moments[100:][-100:])
    )
    call, critical = evidence.call_at(device), evidence.critical(device)
    is_there = critical is not None and any(
        block.born <= critical.time <= block.freed for blocks in graphs for block in blocks
    )
    is_cause = evidence.is_short(device) and (is_there or call in group) and count >= thresholds.CULPRIT_SHARE * peak
    if not is_cause and count < max(thresholds.NOTEWORTHY_BYTES, thresholds.CULPRIT_SHARE * peak):
        return
    site, name = group[0].site, evidence.modules[group[0].module].path
    holder = evidence.largest_graph_holder(device) if passes > 1 else None
    mode = "" if group[0].training else " `eval()` does not switch autograd off."
    kept = f" `{holder}` kept the graphs of {plural(passes, 'pass', 'passes')} at once." if holder else ""
    message = (
        f"`{name}` ran on {evidence.place(site)} with autograd switched on. "
        f"It saved {size(count)} that no backward pass used.{kept}{mode}"
    )
    is_pile = passes >= thresholds.FEWEST_PASSES and count >= thresholds.DOMINANT_SHARE * peak
    severity: Severity = "problem" if is_cause or is_pile else "note"
    code = "graph-retained" if holder and passes >= thresholds.FEWEST_PASSES else "needless-graph"
    finding = evidence.finding(code, severity, message, device=device, site=site, holder=holder or name, count=count)
    yield Cause("needless-graph", finding, site, calls=tuple(group))
