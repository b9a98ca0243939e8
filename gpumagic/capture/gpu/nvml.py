"""The whole GPU, as nvidia-smi sees it."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from gpumagic.internals import cuda
from gpumagic.internals.host_limit import host_room
from gpumagic.record.gaps import Gaps
from gpumagic.record.report import Process, WholeGpu


@dataclass(frozen=True)
class NvmlReading:
    """NVML's answers about one GPU. `because` explains those that it would not give."""

    uuid: str
    name: str = ""
    total: int | None = None
    used: int | None = None
    free: int | None = None
    processes: tuple[Process, ...] | None = None
    utilisation: int | None = None
    because: str | None = None


@contextmanager
def _library() -> Iterator[Any]:
    import pynvml

    pynvml.nvmlInit()
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


def keep_open(until: ExitStack) -> None:
    """Starting NVML is slow on some drivers, and free while it is running."""
    with suppress(Exception):
        until.enter_context(_library())


def read_all() -> list[NvmlReading]:
    """Every GPU of the machine, in NVML's order. This neither initialises CUDA nor makes a context."""
    try:
        with _library() as nvml:
            found = []
            for index in range(nvml.nvmlDeviceGetCount()):
                with suppress(nvml.NVMLError):  # It also counts GPUs that we have no permission to use.
                    found.append(_read(nvml, nvml.nvmlDeviceGetHandleByIndex(index)))
            return found
    except Exception:
        return []


def _read(nvml: Any, handle: Any) -> NvmlReading:
    found: dict[str, Any] = {"uuid": nvml.nvmlDeviceGetUUID(handle), "name": nvml.nvmlDeviceGetName(handle)}
    try:
        try:  # The first version counts what the driver reserves as used, and nvidia-smi does not.
            memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
        except nvml.NVMLError:
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        found |= {"total": memory.total, "used": memory.used, "free": memory.free}
        running = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        with suppress(nvml.NVMLError):
            running += nvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
        found["processes"] = tuple(
            {process.pid: Process(process.pid, process.usedGpuMemory) for process in running}.values()
        )
    except nvml.NVMLError:
        found["because"] = "NVML does not report this GPU's memory, as under MIG"
    with suppress(nvml.NVMLError):
        found["utilisation"] = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
    return NvmlReading(**found)


def uuid_of(gpu: int) -> str:
    """NVML and CUDA number GPUs differently."""
    return f"GPU-{torch.cuda.get_device_properties(gpu).uuid}"


def describe(gpu: int, gaps: Gaps) -> WholeGpu | None:
    """A GPU that CUDA has initialised, now."""
    with gaps.guard(f"the whole-GPU figures of cuda:{gpu}"):
        uuid = uuid_of(gpu)
        unlisted = NvmlReading(uuid, torch.cuda.get_device_name(gpu), because="NVML is not available for this GPU")
        reading = next((reading for reading in read_all() if reading.uuid == uuid), unlisted)
        if reading.used is None and cuda.has_context(gpu):  # Without a context, asking CUDA would make one.
            free, total = torch.cuda.mem_get_info(gpu)
            reading = NvmlReading(uuid, reading.name, total, total - free, free, because=reading.because)
        return apportion(reading, cuda.counters(gpu), cuda.has_context(gpu), is_integrated(gpu))
    return None


def is_integrated(gpu: int) -> bool:
    return bool(torch.cuda.get_device_properties(gpu).is_integrated)


def apportion(reading: NvmlReading, counters: cuda.Counters, has_context: bool, shares_host: bool = False) -> WholeGpu:
    if shares_host and reading.total:  # The driver counts the page cache as used, though the system gives that back.
        free = max(0, min(host_room()[1], reading.total - counters.reserved))
        reading = dataclasses.replace(reading, used=reading.total - free, free=free)
    ours, because = _find_ours(reading, counters.reserved) if has_context else (Process(os.getpid(), 0), None)
    mine = ours.bytes if ours else None
    if mine is not None and mine < counters.reserved:
        mine, because = None, "NVML's figure for this process is less than PyTorch has reserved"
    others = [process for process in reading.processes or () if ours and process.pid != ours.pid]
    return WholeGpu(
        uuid=reading.uuid,
        used=reading.used,
        this_process=mine,
        other_processes=None if mine is None or reading.used is None else max(0, reading.used - mine),
        name=reading.name,
        total=reading.total,
        free=reading.free,
        tensors=counters.allocated,
        cache=counters.reserved - counters.allocated,
        context=None if mine is None else mine - counters.reserved,
        others=tuple(sorted(others, key=lambda process: -(process.bytes or 0))),
        unknown_because="it shares the host's memory with all other programs"
        if shares_host
        else reading.because or because,
        is_integrated=shares_host,
    )


def _find_ours(reading: NvmlReading, reserved: int) -> tuple[Process | None, str | None]:
    processes = reading.processes or ()
    ours = [process for process in processes if process.pid == os.getpid()]
    if not ours:
        # In a container NVML shows the host's pids. We have a context, so we are one of those that are large enough.
        ours = [
            process for process in processes if (process.bytes or 0) > reserved and not psutil.pid_exists(process.pid)
        ]
    if len(ours) != 1 and all(process.bytes is not None for process in processes):
        return None, "NVML's process ids are not this container's, so this process cannot be told from the others"
    if len(ours) != 1 or ours[0].bytes is None:
        return (ours[0] if len(ours) == 1 else None), "the driver gives no figures per process, as on Windows and WSL"
    return ours[0], None
