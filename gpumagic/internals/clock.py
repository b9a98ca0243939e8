"""One fine, monotonic clock, and the way to it from the clocks that PyTorch's recorders use.

Kineto and CUDA's history use the wall clock, which can jump. So does the legacy profiler on Linux. On Windows and macOS
that one has a monotonic clock, with a zero of its own.
"""

import ctypes
import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

now = time.perf_counter_ns
TOLERANCE = 2_000_000
_DRIFT = 50_000_000
"""Where only the wall clock is being adjusted, the two part slowly. A straight line corrects that."""
_MARKS, _MARK_BYTES = 8, 12_347
_FROM_1601_TO_1970 = 11_644_473_600 * 10**9
_NEAR_THE_WALL = 1_000_000_000


def legacy_offset() -> int:
    """What to take from the legacy profiler's time, to get ours."""
    measured = _measured_offset()
    return wall_offset() if measured is None else measured


def recalibrate() -> None:
    """Two monotonic clocks can part while the machine sleeps."""
    if _measured_offset() is not None:
        _measured_offset.cache_clear()


def _wall_time() -> int:
    if sys.platform == "win32":  # Before Python 3.13, `time_ns` moves in steps of 16 ms there.
        ticks = ctypes.c_uint64()
        ctypes.windll.kernel32.GetSystemTimePreciseAsFileTime(ctypes.byref(ticks))
        return 100 * ticks.value - _FROM_1601_TO_1970
    return time.time_ns()


def wall_offset() -> int:
    """What to take from a time of the wall clock, to get ours."""
    readings = ((now(), _wall_time(), now()) for _ in range(2))
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return wall - (before + after) // 2


@functools.cache
def _measured_offset() -> int | None:
    """None where it uses the wall clock. A thread has one profiler, so this takes a thread of its own."""
    found: list[int] = []
    thread = threading.Thread(target=_time_some_frees, args=(found,), name="gpumagic-clock")
    thread.start()
    thread.join()
    return None if not found or abs(found[0] - wall_offset()) < _NEAR_THE_WALL else found[0]


def _time_some_frees(found: list[int]) -> None:
    bindings: Any = torch._C
    profiler, brackets = bindings._profiler, []
    config = profiler.ProfilerConfig(
        profiler.ProfilerState.CPU, False, True, *[False] * 3, profiler._ExperimentalConfig()
    )
    bindings._autograd._enable_profiler_legacy(config)
    try:
        for _ in range(_MARKS):
            mark = torch.UntypedStorage(_MARK_BYTES, device="cpu")
            before = now()
            del mark
            brackets.append((before, now()))
    finally:
        events = [event for thread in bindings._autograd._disable_profiler_legacy() for event in thread]
    times = [int(event.start_us() * 1000) for event in events if event.cpu_memory_usage() == -_MARK_BYTES]
    pairs = ((after - before, at - (before + after) // 2) for at, (before, after) in zip(times, brackets, strict=False))
    found += [offset for _, offset in sorted(pairs)[:1]]


class Session:
    """From when a recorder starts to when it is read."""

    def __init__(self, read_offset: Callable[[], int] = wall_offset) -> None:
        self.start, self._offset, self._read_offset = now(), read_offset(), read_offset
        self.agrees = True
        """False once the recorder's clock has been seen to differ from ours."""

    def converter(self, is_straight: bool) -> Callable[[int], int]:
        """Call it when the recorder stops. Kineto dates events on a straight line, and so spreads a jump over them."""
        start, end, offset, jump = self.start, now(), self._offset, self._read_offset() - self._offset
        if abs(jump) <= TOLERANCE:
            return lambda at: at - offset
        self.agrees = is_straight and abs(jump) <= _DRIFT
        if is_straight:
            return lambda at: start + (at - offset - start) * (end - start) // ((end - start + jump) or 1)
        return lambda at: at - offset if start <= at - offset <= end else at - offset - jump

    def check(self, first: int, last: int) -> None:
        """With the converted times of two events."""
        self.agrees &= self.start - TOLERANCE <= first and last <= now() + TOLERANCE
