"""Findings about a GPU as a whole: how full it is beside the others, its cache, its neighbours, and a spill."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpumagic.diagnose import shapes, thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.findings.second_step import cannot_fit_step_2
from gpumagic.record.report import Severity, WholeGpu
from gpumagic.record.units import listing, size

_BARE = re.compile(r"""\.cuda\(\)|["']cuda["']""")


class Imbalance(NamedTuple):
    roomy: str
    is_parallel: bool
    is_unused: bool


class Others(NamedTuple):
    pids: list[int]


def device_imbalance(evidence: Evidence) -> Iterator[Cause]:
    devices = evidence.trace.devices
    peaks = {
        name: figures.peak for name, figures in devices.items() if name.startswith("cuda") and figures.peak is not None
    }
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
    if failed:  # A GPU that the cell never touched is news only when room ran out.
        rooms = {
            name: room
            for name, room in (rooms | evidence.trace.idle_gpus).items()
            if name != failed and room >= max(1, evidence.shortfall)
        }
    if not rooms or (not failed and load < thresholds.IMBALANCE_SHARE * (devices[fullest].capacity or 0)):
        return
    roomy = max(rooms, key=rooms.__getitem__)
    parallel = any(name.kind == "DataParallel" for name in evidence.modules)
    reason = ""
    if parallel:
        reason = " `DataParallel` gathers outputs, computes the loss and keeps the optimizer's state on its first GPU."
    elif fullest == "cuda:0" and any(_BARE.search(statement.source.text) for statement in evidence.program.simple):
        reason = ' A bare `.cuda()` or `device="cuda"` means cuda:0.'
    theirs = f"peaks at {size(peaks[roomy])}" if roomy in peaks else "is unused"
    ours = f"{'needs' if failed else 'peaks at'} {size(load)}" if load else "is full"
    message = f"{fullest} {ours} while {roomy} {theirs} and has {size(rooms[roomy])} to spare.{reason}"
    severity: Severity = "problem" if failed else "note"
    finding = evidence.finding("device-imbalance", severity, message, device=fullest, count=load - peaks.get(roomy, 0))
    yield Cause("device-imbalance", finding, details=Imbalance(roomy, parallel, not load))


def fragmentation(evidence: Evidence) -> Iterator[Cause]:
    shortage = evidence.shortage
    if shortage and shortage.requested and shortage.reserved is not None and shortage.allocated is not None:
        cached = shortage.reserved - shortage.allocated - shortage.pooled
        is_much = cached >= thresholds.CULPRIT_SHARE * shortage.reserved and _would_fit_in_one_piece(evidence)
        if is_much and cached * thresholds.HEADROOM >= evidence.shortfall > 0 and not shortage.expandable:
            message = (
                f"{size(cached)} is cached but unused, and the largest piece of it is {size(shortage.largest_cached)}. "
                "`empty_cache()` cannot return it, because tensors in use share its segments."
            )
            finding = evidence.finding("fragmentation", "problem", message, device=shortage.device, count=cached)
            yield Cause("fragmentation", finding)
    for name, device in evidence.trace.devices.items():
        waste = (device.reserved_peak or 0) - (device.peak or 0) - device.pooled
        is_much = waste >= thresholds.CULPRIT_SHARE * (device.capacity or 0)
        if is_much and device.retries >= 2 and not evidence.ran_out(name):
            message = (
                f"The allocator had to empty its cache {device.retries:,} times to find room in one piece, which is "
                f"slow. It reserved up to {size(waste)} more than the tensors needed."
            )
            yield Cause("fragmentation", evidence.finding("fragmentation", "note", message, device=name, count=waste))


def private_pools(evidence: Evidence) -> Iterator[Cause]:
    for name, device in evidence.trace.devices.items():
        pooled = evidence.shortage.pooled if evidence.shortage and evidence.ran_out(name) else device.pooled
        is_cause = evidence.ran_out(name) and pooled >= max(evidence.shortfall, thresholds.NOTEWORTHY_BYTES)
        if is_cause or (device.capacity and pooled >= thresholds.NEIGHBOUR_SHARE * device.capacity):
            message = (
                f"{size(pooled)} of {name} is kept in private pools, which other tensors cannot use. CUDA graphs have "
                'such pools, and so does `torch.compile` with `mode="reduce-overhead"`.'
            )
            finding = evidence.finding(
                "private-pools", "problem" if is_cause else "note", message, device=name, count=pooled
            )
            yield Cause("private-pools", finding)


def spilled(evidence: Evidence) -> Iterator[Cause]:
    for name, device in evidence.trace.devices.items():
        needed = max(device.reserved_peak or 0, device.peak or 0)
        if name.startswith("cuda") and device.capacity and needed > device.capacity and not evidence.trace.goal:
            message = (
                f"PyTorch took {size(needed)}, but {name} has only {size(device.capacity)}. The driver put at least "
                f"{size(needed - device.capacity)} in the host's memory. "
                "That raises no error, but it is many times slower."
            )
            yield Cause(
                "spilled", evidence.finding("spilled", "problem", message, device=name, count=needed - device.capacity)
            )


def _would_fit_in_one_piece(evidence: Evidence) -> bool:
    """That is known only where the rest of the work has been seen to fit, or the failed request is all that is left."""
    shortage = evidence.shortage
    if shortage is None or any(grown.device == shortage.device for grown in evidence.grown):
        return False
    if shortage.site.phase is None:
        return not any(where.source_line == shortage.site.source_line for _, where in evidence.activity.actions)
    is_usual = not shapes.inputs_at(evidence, shortage.device)[1]
    call = evidence.call_at(shortage.device)
    has_fitted = call is None or any(
        other.stack == call.stack and other is not call for other in evidence.activity.calls
    )
    return (evidence.failed_step or 0) > 1 and is_usual and has_fitted and not cannot_fit_step_2(evidence)


def other_process(evidence: Evidence) -> Iterator[Cause]:
    for name, device in evidence.trace.devices.items():
        if device.whole_gpu is None or not device.whole_gpu.total:
            continue
        theirs, is_exact = _held_by_others(device.whole_gpu)
        is_cause = evidence.ran_out(name) and theirs >= max(
            evidence.shortfall, thresholds.CULPRIT_SHARE * device.whole_gpu.total
        )
        if not is_cause and theirs < thresholds.NEIGHBOUR_SHARE * device.whole_gpu.total:
            continue
        others = device.whole_gpu.others
        pids = listing([str(process.pid) for process in others])
        if len(others) == 1:
            who = f"Another process (pid {pids}) holds"
        else:
            who = f"Other processes (pids {pids}) hold" if others else "Other processes hold"
        share = size(theirs) if is_exact else f"at least {size(theirs)}"
        message = f"{who} {share} of the {size(device.whole_gpu.total)} on {name}."
        finding = evidence.finding(
            "other-process", "problem" if is_cause else "note", message, device=name, count=theirs
        )
        yield Cause("other-process", finding, details=Others([process.pid for process in others]))


def _held_by_others(gpu: WholeGpu) -> tuple[int, bool]:
    if gpu.is_integrated:  # What it counts as used includes the page cache, which the system gives back.
        return sum(process.bytes or 0 for process in gpu.others), True
    if gpu.other_processes is not None:
        return gpu.other_processes, True
    # No context is this large, so the rest must be somebody else's.
    return max(0, (gpu.used or 0) - (gpu.tensors or 0) - (gpu.cache or 0) - thresholds.LARGEST_CONTEXT), False
