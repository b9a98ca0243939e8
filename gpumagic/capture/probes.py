"""Look at who holds what while the cell runs: at the ends of steps, and at each round of a loop."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType

from gpumagic.internals import clock, collector
from gpumagic.record.census import Census, Held, held_by_path
from gpumagic.record.gaps import UnavailableError
from gpumagic.record.trace import Boundary, Reading, Rounds
from gpumagic.record.units import KiB, MiB

_EVERY_ROUND_UNTIL, _SPACING = 8, 1.2
_LEAST_RISE, _LEAST_RESIDENT_RISE = 64 * KiB, 3 * MiB
_MOST_LOOKS, _MOST_READINGS, _MOST_TENSORS = 40, 300, 60_000


@dataclass
class _Loop:
    rounds: int = 0
    due: int = 1
    level: int | None = None
    """At the last look."""
    resident: int = 0
    steps: int = 0
    readings: list[Reading] = field(default_factory=list)


class Probes:
    """A look takes milliseconds. So they get rarer as a loop goes on, and are made only when memory has risen."""

    def __init__(
        self,
        look: Callable[[FrameType], Census],
        level: Callable[[], int],
        steps: Callable[[], int],
        resident: Callable[[], int],
    ) -> None:
        self._look, self._level, self._steps, self._resident = look, level, steps, resident
        self._loops: dict[Boundary, _Loop] = {}
        self._looks, self._readings, self._tensors = _MOST_LOOKS, _MOST_READINGS, _MOST_TENSORS

    def is_due(self, boundary: Boundary) -> bool:
        """Counts the round."""
        loop = self._loops.get(boundary) or self._loops.setdefault(boundary, _Loop(steps=self._steps() - 1))
        loop.rounds += 1
        return loop.rounds >= loop.due

    def read(self, boundary: Boundary) -> None:
        loop = self._loops[boundary]
        loop.due = loop.rounds + 1 if loop.rounds < _EVERY_ROUND_UNTIL else round(loop.rounds * _SPACING)
        steps, is_step = self._steps(), boundary.kind == "step"
        if not is_step and (self._readings <= 0 or (steps and steps - loop.steps >= loop.rounds > 1)):
            return  # Every round has had a step, and those are read.
        self._readings -= 1
        level, resident = self._level(), self._resident()
        has_risen = loop.level is not None and level >= loop.level + _LEAST_RISE
        has_risen |= loop.level is not None and resident >= loop.resident + _LEAST_RESIDENT_RISE
        if has_risen or loop.level is None:
            loop.resident = resident
        with collector.collector_paused():  # Our own objects must not set it off, and so hide a leak through cycles.
            held = self._held() if has_risen and self._tensors > 0 and (self._looks > 0 or is_step) else None
        if has_risen or loop.level is None or level < loop.level:
            loop.level = level
        loop.readings.append(Reading(loop.rounds, clock.now(), level, has_risen, held))

    def _held(self) -> dict[tuple[str, str], Held] | None:
        if (census := untraced_look(self._look)) is None:
            return None
        self._looks -= 1
        self._tensors -= len(census.storages) if census.is_whole else _MOST_TENSORS
        return held_by_path(census) if census.is_whole else None

    def rounds(self) -> list[Rounds]:
        loops = self._loops.items()
        return [Rounds(key, loop.rounds, tuple(loop.readings)) for key, loop in loops if len(loop.readings) > 1]


def untraced_look(look: Callable[[FrameType], Census]) -> Census | None:
    """None where another thread is in the way."""
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        return look(sys._getframe())
    except UnavailableError:
        return None
    finally:
        sys.settrace(tracer)
