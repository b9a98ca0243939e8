"""cudnn-benchmark: the peak is a workspace that cuDNN took once, to try its algorithms."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.record.trace import NO_MODULE, Block, Detail, Site
from gpumagic.record.units import size


def cudnn_benchmark(evidence: Evidence) -> Iterator[Cause]:
    for name, device in evidence.trace.devices.items():
        instant = evidence.critical(name)
        if not device.tunes_convolutions or device.detail is None or instant is None or evidence.ran_out(name):
            continue
        trials = _trials(evidence, device.detail)
        largest = max(
            (block for block, _ in instant.blocks if block in trials), key=lambda block: block.size, default=None
        )
        if largest and largest.size >= thresholds.TEMPORARY_SHARE * instant.bytes:
            message = (
                f"{size(largest.size)} of the peak is a workspace that cuDNN took for a moment. With "
                "`torch.backends.cudnn.benchmark = True` it tries its algorithms once for each shape, in as much "
                f"memory as is free. Without those workspaces the peak is {size(_peak_without(device.detail, trials))}."
            )
            finding = evidence.finding(
                "cudnn-benchmark", "note", message, device=name, site=largest.site, count=largest.size
            )
            yield Cause("cudnn-benchmark", finding, largest.site)


def _trials(evidence: Evidence, detail: Detail) -> set[Block]:
    """Large blocks of a convolution that are freed before anything else happens, and that later steps do not need."""
    names, steps = evidence.modules, evidence.steps
    if not any("Conv" in name.kind for name in names):
        return set()
    brief: defaultdict[tuple[Site, int], list[Block]] = defaultdict(list)
    for block in (detail.blocks[event] for event, after in pairwise(detail.events) if event >= 0 and after == ~event):
        if block.site and block.size >= thresholds.NOTEWORTHY_BYTES and not block.label:
            is_convolution = block.site.module != NO_MODULE and "Conv" in names[block.site.module].kind
            if is_convolution or block.site.phase == "backward":
                brief[block.site, block.size].append(block)
    once = (alike for alike in brief.values() if len({steps.at(block.born) for block in alike}) == 1)
    return {block for alike in once for block in alike}


def _peak_without(detail: Detail, left_out: set[Block]) -> int:
    level = peak = sum(block.size for block in detail.blocks if not block.born)
    for event in detail.events:
        block = detail.blocks[event if event >= 0 else ~event]
        if block not in left_out:
            level += block.size if event >= 0 else -block.size
        peak = max(peak, level)
    return peak
