"""How much of a cell is watched in detail."""

import math
from dataclasses import dataclass

DEFAULT_STEPS = 3
EVENTS, LINES, CALLS = 100_000, 1_000_000, 10_000_000
LINES_PER_FUNCTION = 100_000
MOST_REOPENINGS = 8


@dataclass(frozen=True)
class Budget:
    """The window closes after `steps` optimizer steps, or when one of the counts is spent. They grow with `steps`."""

    steps: float = DEFAULT_STEPS
    share: float = 1
    """Of the counts. A window that opens again gets less."""

    @classmethod
    def of(cls, detail: object) -> "Budget":
        if detail == "all":
            return cls(math.inf)
        if type(detail) is not int or detail < 1:
            raise ValueError(f"detail should be a number of optimizer steps, 1 or more, or 'all', not {detail!r}.")
        return cls(detail)

    @property
    def scale(self) -> float:
        return self.share * max(1, self.steps / DEFAULT_STEPS)

    def spent(self, events: int, lines: int, calls: int) -> str | None:
        """The count that ran out, in words."""
        counts = ((events, EVENTS, "allocations and frees"), (lines, LINES, "lines"), (calls, CALLS, "Python calls"))
        for used, allowed, name in counts:
            if used >= allowed * self.scale:
                return f"after {allowed * self.scale:,.0f} {name}"
        return None
