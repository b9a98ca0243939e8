"""Look at who holds what by the clock, so that growth is seen in any code, and is known when the process is killed."""

import sys
import time
from collections.abc import Callable
from types import FrameType

from gpumagic.capture.probes import untraced_look
from gpumagic.internals import call_stack, clock, collector
from gpumagic.record.census import Census, held_by_path
from gpumagic.record.trace import Reading
from gpumagic.record.units import MiB

_SECONDS, _COST_RATIO = 0.4, 60
_LEAST_RISE = 4 * MiB
_KEPT = 12


class TimedScans:
    """Only when memory has reached a new height, and for a small part of the time."""

    def __init__(self, look: Callable[[FrameType], Census]) -> None:
        self.readings: list[Reading] = []
        """The first, and the latest."""
        self._look, self._due, self._height = look, time.monotonic() + _SECONDS / 2, 0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def read(self, height: int) -> bool:
        """`height` is how far memory has ever been above the start. True if there is a new reading."""
        began = time.monotonic()
        self._due = began + _SECONDS / 2
        if height < self._height + _LEAST_RISE or call_stack.is_importing_or_compiling(sys._getframe()):
            return False
        with collector.collector_paused():
            census = untraced_look(self._look)
            held = held_by_path(census) if census and census.is_whole else None
        self._height, self._due = height, began + max(_SECONDS, _COST_RATIO * (time.monotonic() - began))
        if held is not None:
            reading = Reading(len(self.readings), clock.now(), height, True, held)
            self.readings = [*self.readings[:1], *self.readings[1:][-_KEPT:], reading]
        return held is not None
