"""garbage-cycles: only reference cycles hold tensors, so they wait for the collector."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.categories import span_at
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence, busiest_site
from gpumagic.record.census import GARBAGE
from gpumagic.record.report import Severity
from gpumagic.record.trace import BEFORE, Block
from gpumagic.record.units import size


class Garbage(NamedTuple):
    is_from_earlier: bool


def garbage_cycles(evidence: Evidence) -> Iterator[Cause]:
    holding = next((holding for holding in evidence.census.holdings if holding.kind == "garbage"), None)
    waiting = evidence.freed_by([holding]) if holding else set()
    sizes = evidence.bytes_by_device(waiting)
    collected = {device: _collected(evidence, device) for device in evidence.histories}
    totals = {
        device: sizes[device] + sum(block.size for block in collected.get(device, ()))
        for device in {*sizes, *collected}
    }
    device = max(sorted(totals), key=totals.__getitem__, default=None)
    if device is None or totals[device] < thresholds.LEFTOVER_BYTES:
        return
    blocks = [*collected.get(device, ()), *filter(None, map(evidence.block_of, waiting))]
    site, repeats = busiest_site(blocks), rounds_of(evidence, blocks)
    if not sizes[device] and repeats < thresholds.FEWEST_PASSES:
        return
    link = holding.through if holding else None
    count = sizes[device] or totals[device]
    message = (
        f"{size(count)} of tensors{evidence.made_on(site)}{',' if site else ''} "
        f"{'waits' if sizes[device] else 'had to wait'} for the garbage collector, held only by reference "
        f"cycles{f' through `{link.name}`' if link else ''}. The collector counts objects, not bytes, so it may not "
        "run in time."
    )
    former = _former_holder(evidence, waiting, count)
    if former:
        message = (
            f"`{former}` had piled up {size(count)} in an earlier run. The cell has replaced that variable, but "
            "reference cycles keep the old tensors until the garbage collector runs."
        )
    keeps_coming = repeats >= thresholds.FEWEST_PASSES and totals[device] >= thresholds.GARBAGE_BYTES
    severity: Severity = "problem" if keeps_coming else evidence.severity(device, count)
    was_all_seen = evidence.trace.detail_ended is None
    growth = evidence.growth(device, totals[device], evidence.steps.count) if keeps_coming and was_all_seen else None
    finding = evidence.finding(
        "garbage-cycles", severity, message, device=device, site=site, holder=GARBAGE, count=count, growth=growth
    )
    older = evidence.bytes_by_device(waiting - evidence.made_here(waiting))[device]
    details = Garbage(2 * older > count)
    yield Cause("garbage-cycles", finding, site, holding, paths=(former,) if former else (), details=details)


def _former_holder(evidence: Evidence, waiting: set[int], count: int) -> str | None:
    """The container that had most of the garbage when the cell began."""
    places = {evidence.census.storages[number].identity for number in waiting}
    before = evidence.trace.reassigned
    for holding in before.holdings:
        storages = (before.storages[number] for number in holding.reach)
        waiting_bytes = sum(storage.size for storage in storages if storage.identity in places)
        if holding.kind == "container" and 2 * waiting_bytes >= count:
            return holding.path
    return None


def _collected(evidence: Evidence, device: str) -> list[Block]:
    """What the largest collection freed. A cell that collects in every round never has more than that waiting."""
    by_collection: defaultdict[object, list[Block]] = defaultdict(list)
    spans = evidence.activity.collections
    if spans:
        for block in evidence.histories[device].blocks:
            if block.born != BEFORE and (span := span_at(spans, block.freed)):
                by_collection[span].append(block)
    return max(by_collection.values(), key=lambda blocks: sum(block.size for block in blocks), default=[])


def rounds_of(evidence: Evidence, blocks: list[Block]) -> int:
    """In how many separate runs of one line these blocks were made."""
    epochs = evidence.activity.epochs
    made: defaultdict[int | None, set[int | None]] = defaultdict(set)
    for block in blocks:
        if block.site:
            made[block.site.line].add(
                evidence.steps.at(block.born) if evidence.steps.kind else bisect_right(epochs, block.born)
            )
    return max(map(len, made.values()), default=0)
