"""The largest whole number that fits, from as few tries as may be."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

Load = Callable[[int], float | None]
_LARGEST = 2**24
_AIM = 0.98


class Refused(Exception):
    """The user's code raises an error with this value."""


@dataclass
class Largest:
    """`load_at` gives how full the GPU gets with a value, or None where it runs out."""

    load_at: Load
    step: int = 1
    forecast: Callable[[], Load | None] = lambda: None
    """Gives a quick stand-in for `load_at`, once there is one. It sets the aim, and `load_at` confirms."""
    loads: dict[int, float | None] = field(default_factory=dict)
    refusals: dict[int, str] = field(default_factory=dict)
    found: int | None = None

    def find(self, start: int, precision: float) -> int | None:
        """0 if nothing fits, and None if the value makes no difference. The code must accept `start`."""
        for _ in self.tries(start, precision):
            pass
        return self.found

    def tries(self, start: int, precision: float) -> Iterator[int]:
        """Each value, just before it is tried. At the end `found` has the answer."""
        self.loads[start] = self.load_at(start)
        while True:
            step, above = self.multiple, self._first_too_large()
            fitting = sorted((value, load) for value, load in self.loads.items() if load is not None and value < above)
            low = fitting[-1][0] if fitting else 0
            self.found = low
            if above <= math.ceil(low * precision) or (fitting[1:] and _full_at(fitting, 1) <= low * precision):
                return
            if above > _LARGEST and (low + step > _LARGEST or (fitting[2:] and fitting[-1][1] <= fitting[-3][1])):
                self.found = None
                return
            foreseen = self._foreseen(low or start, precision)
            if low and foreseen is not None and foreseen <= low * precision:
                return
            aim = foreseen if foreseen and foreseen < above else _next_guess(fitting, above, precision)
            floor = max([low, *(refused for refused in self._out_of_range() if refused < min(self.loads))])
            value = min(aim, above - 1) // step * step
            value = max(value, (floor // step + 1) * step)
            if value >= above:
                return
            yield value
            try:
                self.loads[value] = self.load_at(value)
            except Refused as refusal:
                self.refusals[value] = str(refusal)

    def _foreseen(self, start: int, precision: float) -> int | None:
        load_at = self.forecast()
        return Largest(load_at, self.multiple).find(start, precision) if load_at else None

    @property
    def multiple(self) -> int:
        """The smallest number that divides all accepted values, and none of those that might be no multiple of it."""
        common = math.gcd(*self.loads)
        refused = [value for value in self.refusals if value % common and value < self._first_out_of_range()]
        divisors = (divisor for divisor in range(1, common + 1) if common % divisor == 0)
        return math.lcm(self.step, next(divisor for divisor in divisors if all(value % divisor for value in refused)))

    def _out_of_range(self) -> list[int]:
        """Refused values that no rule about multiples explains, such as a length beyond the model's positions."""
        return [value for value in self.refusals if value % math.gcd(*self.loads) == 0]

    def _first_out_of_range(self) -> int:
        return min((value for value in self._out_of_range() if value > min(self.loads)), default=_LARGEST + 1)

    def _first_too_large(self) -> int:
        return min([self._first_out_of_range(), *(value for value, load in self.loads.items() if load is None)])


def _next_guess(fitting: list[tuple[int, float]], above: int, precision: float) -> int:
    """Memory is nearly linear in a batch, so aim just short of where the line says that the GPU is full."""
    if not fitting:
        return above // 4
    low, load = fitting[-1]
    if len(fitting) == 1:
        aim = low * _AIM / max(load, 1 / 64)
    else:
        aim = _full_at(fitting, _AIM)
        aim = min(aim, 64 * low) if aim < math.inf else 8 * low
    if aim >= above:
        is_close = len(fitting) > 1 and aim < above * 1.05
        aim = above / precision**2 if is_close else (low + above) / 2
    return int(max(aim, low * precision))


def _full_at(fitting: list[tuple[int, float]], load: float) -> float:
    """By the line through the last two. Memory that is not linear grows faster, so no larger value has that load."""
    (before, load_before), (last, last_load) = fitting[-2:]
    slope = (last_load - load_before) / (last - before)
    return last + (load - last_load) / slope if slope > 0 else math.inf
