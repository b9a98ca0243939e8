"""A short explanation of an out-of-memory error that nothing was measuring."""

import torch

from gpumagic.capture.gpu import nvml, oom_errors
from gpumagic.diagnose.holder_list import list_holders, list_host_holders
from gpumagic.display.message import Message
from gpumagic.display.outline import gpu_parts
from gpumagic.internals import cuda
from gpumagic.record.gaps import Gaps
from gpumagic.record.report import HOST
from gpumagic.record.units import listing, request_in_words, size
from gpumagic.retention import roots
from gpumagic.retention.take_census import take_census
from gpumagic.workspace import Workspace

_LIMIT = 300_000


def explain(error: BaseException, workspace: Workspace) -> Message | None:
    """None for any other error. It only looks, and releases nothing."""
    refusal = oom_errors.refusal_in(error)
    if refusal is None:
        return None
    asked = f": it asked for {request_in_words(refusal.requested, refusal.free)}" if refusal.requested else ""
    census = take_census(
        [*roots.of_error(error, None), *workspace.roots()],
        cuda.live_blocks(),
        limit=_LIMIT,
        with_host=refusal.device == HOST,
    )
    holders = [holder for holder in list_holders(census) if holder.device == refusal.device]
    holders = sorted([*holders, *list_host_holders(census)], key=lambda holder: -holder.bytes)
    largest = [
        f"`{holder.path}` ({size(holder.bytes)})" for holder in holders[:5] if 50 * holder.bytes >= holders[0].bytes
    ]
    details = [f"Largest holders: {listing(largest, 5)}."] if largest else []
    is_gpu = refusal.device.startswith("cuda") and torch.cuda.is_initialized()
    if is_gpu and (gpu := nvml.describe(int(refusal.device[5:]), Gaps())):
        details.append(
            f"The GPU now: {', '.join(f'{name} {size(count)}' for _, name, count in gpu_parts(gpu) if count != 0)}."
        )
        details += [
            f"Process {process.pid} holds {size(process.bytes)} of it." for process in gpu.others[:3] if process.bytes
        ]
    details.append(
        "`%gpufree` releases the failed call's variables. `%gpufix` writes a version of the cell that fits, "
        "and `%%gpumem` on the cell explains the cause."
    )
    return Message(f"Out of memory on {refusal.device}{asked}.", (*details, *census.gaps))
