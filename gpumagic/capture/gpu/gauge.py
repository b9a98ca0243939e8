"""Peaks from an accelerator's own counters, which the cell is free to read and to reset."""

from collections.abc import Callable

from gpumagic.capture.series import Series
from gpumagic.internals.cuda import Counters
from gpumagic.record.trace import DeviceTrace


class Gauge:
    """One device. Its counter was reset when the cell began, and is read before each later reset."""

    def __init__(self, read: Callable[[], Counters], first: Counters | None = None) -> None:
        self._read = read
        self.first = self.last = first or read()
        self.peak, self._reserved_peak = self.first.allocated, self.first.reserved
        self._peak_after_steps = 0
        self._series = Series()

    def update(self, steps: int) -> bool:
        """`steps` is how many optimizer steps are complete. True if the peak rose."""
        self.last = now = self._read()
        if now.reserved_peak > self._reserved_peak:
            self._reserved_peak = now.reserved_peak
        if now.peak <= self.peak:
            return False
        self.peak, self._peak_after_steps = now.peak, steps
        return True

    def sample(self, step: int | None, rose: bool) -> None:
        self._series.add(step, self.last.allocated, self.peak if rose else None)

    @property
    def was_used(self) -> bool:
        return bool(self._reserved_peak or self.peak or self.last.events != self.first.events)

    def trace(self) -> DeviceTrace:
        is_idle = self.last.events == self.first.events and self.first.allocated == self.last.allocated == self.peak
        return DeviceTrace(
            start=self.first.allocated,
            peak=self.peak,
            end=self.last.allocated,
            peak_after_steps=self._peak_after_steps,
            reserved_peak=self._reserved_peak,
            later=self._series.samples(),
            retries=max(0, self.last.retries - self.first.retries),
            is_idle=is_idle,
        )
