"""The CUDA allocator's counters and history, reached without initialising CUDA or creating a context."""

import ctypes
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from gpumagic.internals.dynamo import hide_from_compiler
from gpumagic.internals.patches import surround

_C: Any = torch._C
_RELEASE = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


class Counters(NamedTuple):
    allocated: int = 0
    peak: int = 0
    reserved: int = 0
    reserved_peak: int = 0
    events: int = 0
    retries: int = 0


def gpu_count() -> int:
    """Zero until CUDA is initialised: asking earlier would make a later CUDA_VISIBLE_DEVICES a silent no-op."""
    return count_initialised_gpus() if torch.cuda.is_initialized() else 0


def count_initialised_gpus() -> int:
    """For callbacks of `when_initialised`, which run just before `is_initialized()` turns true."""
    return int(_C._cuda_getDeviceCount())


@functools.cache
def has_driver() -> bool:
    """Whether there may be GPUs to choose from. Loading the driver's library does not initialise it."""
    if torch.version.hip:
        return True
    if not torch.version.cuda:
        return False
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def has_own_allocator() -> bool:
    """Under `backend:cudaMallocAsync` the driver allocates. There are counters, but no blocks or history."""
    return bool(_C._cuda_getAllocatorBackend() == "native")


def idle_in_private_pools(segments: list[dict[str, Any]]) -> int:
    """The unused bytes that CUDA graphs and other pools keep for themselves."""
    private = (segment for segment in segments if any(segment.get("segment_pool_id") or ()))
    return sum(segment["total_size"] - segment["allocated_size"] for segment in private)


def has_context(index: int) -> bool:
    return bool(_C._cuda_hasPrimaryContext(index))


def current_gpu() -> int:
    return int(_C._cuda_getDevice())


def counters(index: int) -> Counters:
    """`torch.cuda.memory_stats` flattens and sorts the same figures, at six times the cost."""
    stats = _C._cuda_memoryStats(index)
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    blocks = stats["allocation"]["all"]
    events = blocks["allocated"] + blocks["freed"] + stats["num_ooms"]
    figures = (allocated["current"], allocated["peak"], reserved["current"], reserved["peak"])
    return Counters(*figures, events, stats["num_alloc_retries"])


def watch_peak_resets(before: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Every public way to reset a peak ends in one of these, however it was imported. Yields the undo of each patch."""
    for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats", "_xpu_resetPeakMemoryStats"):
        if hasattr(_C, name):
            yield surround(_C, name, lambda *_: before())


def when_initialised(callback: Callable[[], None]) -> Callable[[], None]:
    """Queue `callback` for the moment CUDA initialises. Unlike `_lazy_call`, this can be undone."""
    queue: list[Any] = torch.cuda._queued_calls
    entry: Any = (callback, [])
    queue.append(entry)

    def undo() -> None:
        with suppress(ValueError):
            queue.remove(entry)

    return undo


def is_history_on() -> bool:
    """Crashes the process before CUDA is initialised."""
    return bool(_C._cuda_isHistoryEnabled())


def restart_history() -> None:
    """Record allocations without stacks, which would cost several times as much, and drop the entries so far."""
    torch.cuda.memory._record_memory_history("all", context=None, stacks="python", clear_history=True)


def stop_history() -> None:
    torch.cuda.memory._record_memory_history(None, context=None, stacks="python", clear_history=True)


def watch_history_changes(before: Callable[[], None], after: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """History is global, and the cell may turn it on or off. Yields the undo of each patch."""
    for name in ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"):
        yield surround(_C, name, lambda *_, **__: before(), after)


def snapshot() -> dict[str, Any]:
    """The segments and the history of all GPUs."""
    return dict(_C._cuda_memorySnapshot(None))


def segments() -> list[dict[str, Any]]:
    """The segments of all GPUs. Where it can, this skips the history, which may be long."""
    return initialised_segments() if gpu_count() and has_own_allocator() else []


def initialised_segments() -> list[dict[str, Any]]:
    try:
        return list(_C._cuda_memorySnapshot((0, 0, False))["segments"])
    except (TypeError, RuntimeError):
        return list(snapshot()["segments"])


def keeps_workspaces() -> bool:
    """Whether cuBLAS keeps a block for each thread and GPU. From PyTorch 2.15 each call takes one and returns it."""
    return _RELEASE < (2, 15) or os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"


def shares_workspaces() -> bool:
    """Whether cuBLASLt borrows the block that cuBLAS keeps, instead of taking 1 MiB of its own."""
    return _RELEASE >= (2, 12) and keeps_workspaces()


def workspace_sizes() -> set[int]:
    """A workspace of cuBLAS counts as allocated, and belongs to no tensor."""
    configured = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    return {8_519_680, 32 << 20, 1 << 20, sum(int(kibibytes) * 1024 * int(count) for kibibytes, count in configured)}


def live_blocks() -> dict[str, dict[int, int]]:
    """The size of each allocated block, by device and address."""
    blocks: dict[str, dict[int, int]] = {}
    for segment in segments():
        sizes = blocks.setdefault(f"cuda:{segment['device']}", {})
        sizes.update((b["address"], b["size"]) for b in segment["blocks"] if b["state"] == "active_allocated")
    return blocks


_shortage_watchers: list[Callable[[int, int, int, int], None]] = []


@functools.cache
def _attach_observer() -> None:
    """An observer cannot be detached, so one serves for good."""

    @hide_from_compiler
    def observe(gpu: int, requested: int, allowed: int, free: int) -> None:
        for watcher in _shortage_watchers:
            watcher(gpu, requested, allowed, free)

    _C._cuda_attach_out_of_memory_observer(observe)


def watch_shortages(watcher: Callable[[int, int, int, int], None]) -> Callable[[], None]:
    """Call `watcher` in the failing thread, before anything unwinds. Initialises CUDA. Returns the undo."""
    _attach_observer()
    _shortage_watchers.append(watcher)
    return lambda: _shortage_watchers.remove(watcher)


def allocator_settings_function() -> str:
    """How code changes the allocator's settings after CUDA has started."""
    is_new = hasattr(torch._C, "_accelerator_setAllocatorSettings")
    return "torch._C._accelerator_setAllocatorSettings" if is_new else "torch.cuda.memory._set_allocator_settings"


def replace_allocator_settings(function: Callable[[str], None]) -> None:
    vars(torch.cuda.memory)["_set_allocator_settings"] = vars(torch._C)["_accelerator_setAllocatorSettings"] = function
