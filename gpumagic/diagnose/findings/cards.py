"""Findings about a card as a whole: device-imbalance, fragmentation and other-process."""

from collections.abc import Iterator

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.findings.growth import cannot_fit_step_2
from gpumagic.record.report import Card, Finding, Severity
from gpumagic.record.units import listing, size

_EXPANDABLE = (
    "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` in the environment before PyTorch starts CUDA, "
    "and restart the kernel."
)


def device_imbalance(evidence: Evidence) -> Iterator[Finding]:
    devices = evidence.trace.devices
    peaks = {name: each.peak for name, each in devices.items() if name.startswith("cuda") and each.peak is not None}
    if not peaks:
        return
    failed = next((name for name in peaks if evidence.ran_out(name)), None)
    fullest = failed or max(peaks, key=peaks.__getitem__)
    load = max(peaks[fullest], evidence.demand if failed else 0)
    rooms = {
        name: evidence.room(name) or 0
        for name in peaks
        if name != fullest and peaks[name] * thresholds.IMBALANCE_RATIO <= peaks[fullest]
    }
    if failed:  # A card that the cell never touched is news only when room ran out.
        rooms = {
            name: room
            for name, room in (rooms | evidence.trace.idle_cards).items()
            if name != failed and room >= max(1, evidence.shortfall)
        }
    if not rooms or (not failed and load < thresholds.IMBALANCE_SHARE * (devices[fullest].capacity or 0)):
        return
    roomy = max(rooms, key=rooms.__getitem__)
    parallel = any(name.kind == "DataParallel" for name in evidence.trace.activity.modules)
    reason = ""
    if parallel:
        reason = " `DataParallel` gathers outputs, computes the loss and keeps the optimizer's state on its first card."
    elif fullest == "cuda:0":
        reason = ' A bare `.cuda()` or `device="cuda"` means cuda:0.'
    theirs = f"peaks at {size(peaks[roomy])}" if roomy in peaks else "is unused"
    ours = f"{'needs' if failed else 'peaks at'} {size(load)}" if load else "is full"
    message = f"{fullest} {ours} while {roomy} {theirs} and has {size(rooms[roomy])} to spare.{reason}"
    fix = f'Put some of it on {roomy}: `.to("{roomy}")` for tensors, or `%offload PATH --to {roomy}` for a submodule.'
    if not load:
        fix = f'Use {roomy}: `.to("{roomy}")`, or `torch.cuda.set_device({roomy[5:]})` before anything else.'
    elif parallel:
        fix = (
            "Compute the loss inside `forward`, so that only a number is gathered. "
            f"Or pass `output_device={roomy[5:]}` to `DataParallel`, and put the targets on {roomy}."
        )
    severity: Severity = "problem" if failed else "note"
    yield evidence.finding("device-imbalance", severity, message, fix, device=fullest, count=load - peaks.get(roomy, 0))


def fragmentation(evidence: Evidence) -> Iterator[Finding]:
    shortage = evidence.shortage
    if shortage and shortage.requested and shortage.reserved is not None and shortage.allocated is not None:
        cached = shortage.reserved - shortage.allocated
        is_much = cached >= thresholds.CULPRIT_SHARE * shortage.reserved and not cannot_fit_step_2(evidence)
        if is_much and cached * thresholds.HEADROOM >= evidence.shortfall > 0 and not shortage.expandable:
            message = (
                f"{size(cached)} is cached but unused, and the largest piece of it is {size(shortage.largest_cached)}. "
                "`empty_cache()` cannot return it, because tensors in use share its segments."
            )
            yield evidence.finding(
                "fragmentation", "problem", message, _EXPANDABLE, device=shortage.device, count=cached
            )
    for name, device in evidence.trace.devices.items():
        waste = (device.reserved_peak or 0) - (device.peak or 0)
        if (
            device.retries >= 2
            and not evidence.ran_out(name)
            and waste >= thresholds.CULPRIT_SHARE * (device.capacity or 0)
        ):
            message = (
                f"The allocator had to empty its cache {device.retries:,} times to find room in one piece, which is "
                f"slow. It reserved up to {size(waste)} more than the tensors needed."
            )
            yield evidence.finding("fragmentation", "note", message, _EXPANDABLE, device=name, count=waste)


def other_process(evidence: Evidence) -> Iterator[Finding]:
    for name, device in evidence.trace.devices.items():
        if device.card is None or not device.card.total:
            continue
        theirs, is_exact = _held_by_others(device.card)
        is_cause = evidence.ran_out(name) and theirs >= max(
            evidence.shortfall, thresholds.CULPRIT_SHARE * device.card.total
        )
        if not is_cause and theirs < thresholds.NEIGHBOUR_SHARE * device.card.total:
            continue
        others = device.card.others
        pids = listing([str(process.pid) for process in others])
        who = (
            f"Another process (pid {pids}) holds"
            if len(others) == 1
            else f"Other processes (pids {pids}) hold"
            if others
            else "Other processes hold"
        )
        message = f"{who} {'' if is_exact else 'at least '}{size(theirs)} of the {size(device.card.total)} on {name}."
        look = f"`ps -fp {others[0].pid}` shows what it is" if others else "`nvidia-smi` lists them"
        fix = (
            f"Stop {'it' if len(others) == 1 else 'them'} ({look}; often another notebook's kernel), or use another "
            "card."
        )
        yield evidence.finding(
            "other-process", "problem" if is_cause else "note", message, fix, device=name, count=theirs
        )


def _held_by_others(card: Card) -> tuple[int, bool]:
    if card.other_processes is not None:
        return card.other_processes, True
    # No context is this large, so the rest must be somebody else's.
    return max(0, (card.used or 0) - (card.tensors or 0) - (card.cache or 0) - thresholds.LARGEST_CONTEXT), False
