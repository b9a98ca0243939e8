"""out-of-memory: where, when, how much, and what filled the device."""

from collections import Counter
from collections.abc import Sequence

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.findings.remedies import remedy
from gpumagic.record.report import HOST, Failure, Finding
from gpumagic.record.trace import Shortage
from gpumagic.record.units import listing, size

_WORDS = {"optimizer": "optimizer state", "other": "other tensors"}


def out_of_memory(evidence: Evidence, shortage: Shortage, failure: Failure, causes: Sequence[Finding]) -> Finding:
    site, device = shortage.site, shortage.device
    asked = f"It asked for {size(shortage.requested) if shortage.requested else 'more'}"
    if not shortage.requested and device != HOST:
        asked = "It asked for memory outside PyTorch's allocator, such as CUDA's own context"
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
    matters = evidence.in_use >= thresholds.CULPRIT_SHARE * evidence.demand
    named = (
        f" Most is held by {listing([f'`{path}` ({size(count)})' for path, count in holders])}."
        if holders and matters
        else ""
    )
    return evidence.finding(
        "out-of-memory",
        "problem",
        f"{_headline(evidence, shortage, failure)}. {asked}.{held}{named}",
        remedy(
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


def _headline(evidence: Evidence, shortage: Shortage, failure: Failure) -> str:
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
