"""Memory that is allocated, and that no variable reaches."""

from collections import defaultdict
from collections.abc import Iterator

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence, busiest_site
from gpumagic.diagnose.findings.garbage_cycles import rounds_of
from gpumagic.diagnose.findings.retained_graphs import keeper_of_the_lost
from gpumagic.record.census import UNREACHABLE, Storage
from gpumagic.record.report import HOST, Severity
from gpumagic.record.trace import BEFORE, NEVER, Block
from gpumagic.record.units import size


def unreachable(evidence: Evidence) -> Iterator[Cause]:
    holding = next((holding for holding in evidence.census.holdings if holding.kind == "unreachable"), None)
    if holding is None or keeper_of_the_lost(evidence):
        return
    lost = evidence.lost
    for device, total in evidence.bytes_by_device(lost).items():
        blocks = _unnamed_blocks(evidence, device, lost)
        repeats = rounds_of(evidence, blocks)
        seen = sum(block.size for block in blocks)
        keeps_coming = repeats >= thresholds.FEWEST_PASSES and min(total, seen) >= thresholds.LEFTOVER_BYTES
        if keeps_coming and evidence.trace.detail_ended and evidence.steps.count:
            keeps_coming = 2 * total >= _repeated(evidence, blocks) * evidence.steps.count / repeats
        if not keeps_coming and min(total, seen) < thresholds.UNEXPLAINED_BYTES:
            continue
        count = min(total, seen) if evidence.trace.detail_ended is None else total
        if keeps_coming and evidence.trace.detail_ended is None:
            count = min(count, _repeated(evidence, blocks))
        site = busiest_site(_without_one_offs(evidence, blocks) if keeps_coming else blocks)
        is_graph = keeps_coming and bool(holding.graphs and holding.graphs.saves_tensors)
        origin = f"{evidence.made_on(site)}," if site else ""
        message = f"{size(count)}{origin} is still allocated, and no variable reaches it."
        severity: Severity = "problem" if keeps_coming else evidence.severity(device, count)
        finding = evidence.finding(
            "graph-retained" if is_graph else "tensors-retained",
            severity,
            message,
            device=device,
            site=site,
            holder=UNREACHABLE,
            count=count,
            growth=evidence.growth(device, count, evidence.steps.count) if keeps_coming else None,
        )
        yield Cause("unreachable", finding, site)


def _unnamed_blocks(evidence: Evidence, device: str, lost: set[int]) -> list[Block]:
    if device not in evidence.histories:
        return []
    storages = evidence.census.storages
    named = {
        storage.address for number, storage in enumerate(storages) if storage.device == device and number not in lost
    }
    alive = (block for block in evidence.histories[device].blocks if block.freed == NEVER and block.born != BEFORE)
    # Every block of a GPU is in the census, so one that is not there was freed after the window.
    still_there = {storages[number].address for number in lost}
    unnamed = (block for block in alive if block.address not in named and not block.label)
    if device != HOST:
        return [block for block in unnamed if block.address in still_there]
    borrowed = [
        storage for storage in storages if storage.device == HOST and not storage.tracked and storage.address in named
    ]
    return [
        block
        for block in unnamed
        if block.size < thresholds.LEFTOVER_BYTES or not any(_may_lend(block, storage) for storage in borrowed)
    ]


def _may_lend(block: Block, storage: Storage) -> bool:
    """A mapped checkpoint is one block, which stays for as long as any weight in it does."""
    if not block.address:
        return storage.role == "parameters" and storage.size <= block.size
    return block.address <= storage.address < block.address + block.size


def _without_one_offs(evidence: Evidence, blocks: list[Block]) -> list[Block]:
    """A library's workspace is allocated once, on a line that may well leak other blocks every time."""
    by_size: defaultdict[int, list[Block]] = defaultdict(list)
    for block in blocks:
        by_size[block.size].append(block)
    first = min(evidence.steps.at(block.born) or 0 for block in blocks)
    recurs = {
        size for size, alike in by_size.items() if any((evidence.steps.at(block.born) or 1) > first for block in alike)
    }
    return [block for block in blocks if block.size in recurs]


def _repeated(evidence: Evidence, blocks: list[Block]) -> int:
    return sum(block.size for block in _without_one_offs(evidence, blocks))
