"""Advice about a GPU as a whole. No edit of the cell carries it out."""

from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.findings.whole_gpu import Imbalance, Others
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.edits import Editor
from gpumagic.fixes.memory_peak import MemoryPeak


def imbalance(evidence: Evidence, cause: Cause) -> Advice:
    roomy, is_parallel, is_unused = cause.details_as(Imbalance)
    if is_unused:
        return Advice(
            words=f'Use {roomy}: `.to("{roomy}")`, or `torch.cuda.set_device({roomy[5:]})` before anything else.'
        )
    if is_parallel:
        return Advice(
            words="Compute the loss inside `forward`, so that only a number is gathered. "
            f"Or pass `output_device={roomy[5:]}` to `DataParallel`, and put the targets on {roomy}."
        )
    return Advice(
        words=f'Put some of it on {roomy}: `.to("{roomy}")` for tensors, '
        f"or {Editor(evidence).written('%offload', 'PATH', to=roomy)} for a submodule."
    )


def fragmentation(evidence: Evidence, cause: Cause) -> Advice:
    if evidence.trace.platform == "win32":  # It has no expandable segments.
        return Advice(
            words="Call `torch.cuda.empty_cache()` after you release large tensors. Or set "
            "`PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128` in the environment, and restart the kernel."
        )
    return Advice(
        words="Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` in the environment before PyTorch starts CUDA, "
        "and restart the kernel."
    )


def spilled(evidence: Evidence, cause: Cause) -> Advice:
    search = " `%gpufix` looks for a version of the cell that fits." if Editor(evidence).has_magics else ""
    return Advice(
        words=f"Make the work fit on the GPU.{search} To get an error instead of a slow run, call "
        "`torch.cuda.set_per_process_memory_fraction(0.9)` first."
    )


def other_process(evidence: Evidence, cause: Cause) -> Advice:
    pids = cause.details_as(Others).pids
    command = 'tasklist /FI "PID eq {}"' if evidence.trace.platform == "win32" else "ps -fp {}"
    look = f"`{command.format(pids[0])}` shows what it is" if pids else "`nvidia-smi` lists them"
    return Advice(
        words=f"Stop the other {'process' if len(pids) == 1 else 'processes'} on this GPU, or use another GPU. {look}. "
        "It is often another notebook's kernel."
    )


def raise_the_limit(peak: MemoryPeak) -> Advice:
    shortage = peak.evidence.shortage
    if shortage and shortage.limited_to and shortage.free and shortage.free >= peak.requested:
        return Advice(
            words="Raise the limit with `torch.cuda.set_per_process_memory_fraction(1.0)`: the GPU itself has room."
        )
    return Advice()


def expandable_segments(peak: MemoryPeak) -> Advice:
    """Where the tensors would fit, but not in one piece each. Windows has no such segments."""
    trace = peak.evidence.trace
    capacity = trace.devices[peak.device].capacity if trace.is_fragmented and trace.platform != "win32" else None
    if not capacity or peak.evidence.shortfall > 0.1 * peak.demand:
        return Advice()
    code = f'torch.cuda.empty_cache(); {trace.allocator_function}("expandable_segments:True")'
    reason = "The tensors fitted, but the gaps between them could leave no room for a large one."
    caveat = "The allocator keeps that setting until the kernel ends."
    return Advice(change("expandable-segments", "none", reason, peak.editor.at_top(code), caveat=caveat))


def idle_gpu(peak: MemoryPeak) -> Advice:
    """Only in words, since BatchNorm would see fewer rows, and the keys of `state_dict()` would change."""
    trace, call = peak.evidence.trace, peak.call
    idle = [name for name, room in trace.idle_gpus.items() if room >= peak.weights + peak.per_batch / 2]
    if not idle or call is None or (peak.batch or 0) < 2 or 2 * peak.per_batch < peak.demand:
        return Advice()
    path = trace.activity.modules[call.module].path
    return Advice(
        words=f"{idle[0]} is idle. With `{path} = torch.nn.DataParallel({path})`, each GPU takes a part of the batch."
    )
