"""The CUDA allocator's counters and history, reached without initialising CUDA or creating a context."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from gpumagic.internals.patches import surround

_C: Any = torch._C


class Counters(NamedTuple):
    allocated: int = 0
    peak: int = 0
    reserved: int = 0
    reserved_peak: int = 0
    events: int = 0


def card_count() -> int:
    """Zero until CUDA is initialised: asking earlier would make a later CUDA_VISIBLE_DEVICES a silent no-op."""
    return int(_C._cuda_getDeviceCount()) if torch.cuda.is_initialized() else 0


@functools.cache
def has_driver() -> bool:
    """Whether there may be cards to choose from. Loading the driver's library does not initialise it."""
    if torch.version.hip:
        return True
    if not torch.version.cuda:
        return False
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def has_context(index: int) -> bool:
    return bool(_C._cuda_hasPrimaryContext(index))


def current_card() -> int:
    return int(_C._cuda_getDevice())


def counters(index: int) -> Counters:
    """`torch.cuda.memory_stats` flattens and sorts the same figures, at six times the cost."""
    stats = _C._cuda_memoryStats(index)
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    blocks = stats["allocation"]["all"]
    events = blocks["allocated"] + blocks["freed"] + stats["num_ooms"]
    return Counters(allocated["current"], allocated["peak"], reserved["current"], reserved["peak"], events)


def watch_peak_resets(before: Callable[[], None], after: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Every public way to reset a peak ends in one of these, however it was imported. Yields the undo of each patch."""
    for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats", "_xpu_resetPeakMemoryStats"):
        if hasattr(_C, name):
            yield surround(_C, name, lambda *_: before(), after)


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
    """The segments and the history of all cards."""
    return dict(_C._cuda_memorySnapshot(None))


def live_blocks() -> dict[str, dict[int, int]]:
    """The size of each allocated block, by device and address."""
    blocks: dict[str, dict[int, int]] = {}
    for segment in torch.cuda.memory_snapshot() if card_count() else ():
        sizes = blocks.setdefault(f"cuda:{segment['device']}", {})
        sizes.update((b["address"], b["size"]) for b in segment["blocks"] if b["state"] == "active_allocated")
    return blocks
