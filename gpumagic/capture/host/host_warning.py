"""Warn while there is still time. A process that the operating system kills loses its work."""

import time
from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from gpumagic.record.units import MiB, size

_SPANS = (2, 8, 32, 128, 512, 2048)
"""Seconds over which growth must be steady. A slow leak shows only in a long one."""
_SLICES = 4
_LEAST_GROWTH = 32 * MiB
_HORIZON_IN_TRAINING, _HORIZON = 20, 4
"""How many such spans away the end may be. Loading data grows steadily too, so outside training it must be near."""
_STEPS_THAT_GROW = 2
"""Healthy training also grows at first, as activations, gradients and the optimizer's state appear."""
_SECONDS_BETWEEN_CHECKS = 0.25


class _Reading(NamedTuple):
    seconds: float
    resident: int
    steps: int


class Pressure:
    """`room` gives the limit and what is left of it."""

    def __init__(self, room: Callable[[], tuple[int, int]], clock: Callable[[], float] = time.monotonic) -> None:
        self._room, self._clock = room, clock
        self._readings: list[_Reading] = []
        self._has_warned = False

    def observe(self, resident: int, steps: int) -> str | None:
        """The warning, the first time that there is reason for one."""
        now, readings = self._clock(), self._readings
        if self._has_warned or (readings and now - readings[-1].seconds < _SECONDS_BETWEEN_CHECKS):
            return None
        readings.append(_Reading(now, resident, steps))
        if len(readings) > 512:
            readings[:256] = readings[:256:2]
        warning = next(filter(None, (self._over(span) for span in _SPANS if now - readings[0].seconds >= span)), None)
        self._has_warned = warning is not None
        return warning

    def _over(self, span: float) -> str | None:
        last = self._readings[-1]
        starts = (last.seconds - span * (1 - part / _SLICES) for part in range(_SLICES))
        edges = [bisect_left(self._readings, (start,)) for start in starts]
        slices = [self._readings[a:b] for a, b in pairwise([*edges, len(self._readings)])]
        # The floor of each slice, since every step rises and falls.
        floors = [min(reading.resident for reading in part) for part in slices if part]
        rises = [later - earlier for earlier, later in pairwise(floors)]
        if len(floors) < _SLICES or sum(rises) < _LEAST_GROWTH or min(rises) * len(rises) < sum(rises) / 2:
            return None
        rate, steps_before = sum(rises) / len(rises) * _SLICES / span, slices[0][0].steps
        steps = last.steps - steps_before if steps_before >= _STEPS_THAT_GROW else 0
        limit, left = self._room()
        if left > rate * span * (_HORIZON_IN_TRAINING if steps else _HORIZON):
            return None
        step = f", near step {last.steps + round(left / rate * steps / span):,}" if steps else ""
        return (
            f"gpumagic: host memory is growing steadily, by {size(rate)} a second. At this rate the {size(left)} left "
            f"of {size(limit)} runs out in about {_duration(left / rate)}{step}, and the system kills the "
            "process. Interrupt it to see what holds the memory."
        )


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
