"""Memory that no variable holds: cycles that wait for the collector, and blocks that nothing reaches."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.categories import span_at
from gpumagic.diagnose.evidence import Evidence, busiest_site
from gpumagic.diagnose.findings.graphs import keeper_of_the_lost
from gpumagic.record.census import GARBAGE, UNREACHABLE
from gpumagic.record.report import HOST, Finding, Severity
from gpumagic.record.trace import BEFORE, NEVER, Block, Site
from gpumagic.record.units import size

_CURES = {
    "method": "An object stores its own bound method `{}`. Call it by name, or keep a `weakref.WeakMethod`.",
    "closure": "The inner function `{0}` is part of what it refers to. Set `{0} = None` when done, or move it out.",
    "frame": "`{}` keeps a caught exception, which holds its frame. Keep `str(error)` instead.",
    "class": "`{}` objects refer back to their owner, or to each other. Make the back reference a `weakref`.",
}


def garbage_cycles(evidence: Evidence) -> Iterator[Finding]:
    holding = next((each for each in evidence.census.holdings if each.kind == "garbage"), None)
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
    site, repeats = busiest_site(blocks), _rounds(evidence, blocks)
    if not sizes[device] and repeats < thresholds.FEWEST_PASSES:
        return
    link, count = holding.through if holding else None, sizes[device] or totals[device]
    message = (
        f"{size(count)} of tensors{evidence.made_on(site)}{',' * bool(site)} "
        f"{'waits' if sizes[device] else 'had to wait'} for the garbage collector, held only by reference "
        f"cycles{f' through `{link.name}`' if link else ''}. The collector counts objects, not bytes, so it may not "
        "run in time."
    )
    cure = _CURES[link.form].format(link.name) if link else "Break the cycle, or make one of its links a `weakref`."
    fix = f"{cure} Until then, `gc.collect()` after each step frees the memory."
    keeps_coming = repeats >= thresholds.FEWEST_PASSES and totals[device] >= thresholds.GARBAGE_BYTES
    severity: Severity = "problem" if keeps_coming else evidence.severity(device, count)
    was_all_seen = evidence.trace.detail_ended is None
    growth = evidence.growth(device, totals[device], evidence.steps.count) if keeps_coming and was_all_seen else None
    yield evidence.finding(
        "garbage-cycles", severity, message, fix, device=device, site=site, holder=GARBAGE, count=count, growth=growth
    )


def _collected(evidence: Evidence, device: str) -> list[Block]:
    spans = evidence.trace.activity.collections
    freed = (block for block in evidence.histories[device].blocks if block.born != BEFORE and block.freed != NEVER)
    return [block for block in freed if spans and span_at(spans, block.freed)]


def _rounds(evidence: Evidence, blocks: list[Block]) -> int:
    """In how many separate runs of one line these blocks were made."""
    epochs = evidence.trace.activity.epochs
    made: defaultdict[int | None, set[int | None]] = defaultdict(set)
    for block in blocks:
        if block.site:
            made[block.site.line].add(
                evidence.steps.at(block.born) if evidence.steps.kind else bisect_right(epochs, block.born)
            )
    return max(map(len, made.values()), default=0)


def unreachable(evidence: Evidence) -> Iterator[Finding]:
    holding = next((each for each in evidence.census.holdings if each.kind == "unreachable"), None)
    if holding is None or keeper_of_the_lost(evidence):
        return
    lost = evidence.lost
    for device, total in evidence.bytes_by_device(lost).items():
        blocks = _unnamed_blocks(evidence, device, lost)
        repeats, seen = _rounds(evidence, blocks), sum(block.size for block in blocks)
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
        message = (
            f"{size(count)}{evidence.made_on(site)}{',' * bool(site)} is still allocated, and no variable reaches it."
        )
        severity: Severity = "problem" if keeps_coming else evidence.severity(device, count)
        yield evidence.finding(
            "graph-retained" if is_graph else "tensors-retained",
            severity,
            message,
            _cure(evidence, site),
            device=device,
            site=site,
            holder=UNREACHABLE,
            count=count,
            growth=evidence.growth(device, count, evidence.steps.count) if keeps_coming else None,
        )


def _unnamed_blocks(evidence: Evidence, device: str, lost: set[int]) -> list[Block]:
    if device not in evidence.histories:
        return []
    storages = evidence.census.storages
    named = {
        storage.address for number, storage in enumerate(storages) if storage.device == device and number not in lost
    }
    alive = (block for block in evidence.histories[device].blocks if block.freed == NEVER and block.born != BEFORE)
    # Every block of a card is in the census, so one that is not there was freed after the window.
    still_there = {storages[number].address for number in lost}
    unnamed = (block for block in alive if block.address not in named and not block.label)
    return [block for block in unnamed if device == HOST or block.address in still_there]


def _without_one_offs(evidence: Evidence, blocks: list[Block]) -> list[Block]:
    """A library's workspace is allocated once, on a line that may well leak other blocks every time."""
    by_size: defaultdict[int, list[Block]] = defaultdict(list)
    for block in blocks:
        by_size[block.size].append(block)
    first = min(evidence.steps.at(block.born) or 0 for block in blocks)
    recurs = {
        size for size, alike in by_size.items() if any((evidence.steps.at(each.born) or 1) > first for each in alike)
    }
    return [block for block in blocks if block.size in recurs]


def _repeated(evidence: Evidence, blocks: list[Block]) -> int:
    return sum(block.size for block in _without_one_offs(evidence, blocks))


def _cure(evidence: Evidence, site: Site | None) -> str:
    source = "\n".join(statement.source.text for statement in evidence.program.statements)
    if "saved_tensors_hooks" in source:
        return (
            "Make the pack hook return `tensor.detach()`. Returning the tensor itself makes a cycle that is never "
            "collected."
        )
    if "create_graph=True" in source and "backward(" in source:
        return (
            "Use `torch.autograd.grad` instead of `backward(create_graph=True)`, or set each `.grad` to `None` "
            "afterwards."
        )
    where = f"what {place} calls" if (place := evidence.place(site)) else "the libraries that the cell calls"
    return f"Look for a cache or a hook in {where}. If there is none, only restarting the kernel frees it."
