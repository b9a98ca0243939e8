"""The answer to "which GPU is enough?"."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from gpumagic.record.units import GiB, assuming, listing, quoted, size

HEADINGS = ("GPUs", "memory", "fits?", "peak", "with the same results")


class OnGpu(NamedTuple):
    name: str
    capacity: int
    fits: bool | None
    """As the code is."""
    peak: int
    remedies: tuple[str, ...] = ()
    """The lines with which it fits. The peak is then with these."""
    cost: str = ""


@dataclass(frozen=True)
class Enough:
    gpus: tuple[OnGpu, ...]
    """The smallest first."""
    assumptions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    obstacle: str = ""

    @property
    def smallest(self) -> str | None:
        return next((gpu.name for gpu in self.gpus if gpu.fits), None)

    @property
    def fits(self) -> bool | None:
        if self.smallest:
            return None if self.assumptions else True
        return False if {gpu.fits for gpu in self.gpus} == {False} else None

    @property
    def verdict(self) -> str:
        if self.obstacle:
            return f"No prediction. {self.obstacle.rstrip('.')}"
        words = f"Predicted: the smallest known GPU that it fits is the {self.smallest}"
        if not self.smallest:
            words = "Predicted: it fits no known GPU as it is"
        if helped := next((gpu for gpu in self.gpus if gpu.remedies), None):
            words += f". With remedies that keep its results, it fits the {helped.name}"
        return f"{words}. {assuming(self.assumptions)}" if self.assumptions else words

    @property
    def rows(self) -> list[tuple[str, ...]]:
        """From the smallest that fits in any way, until all the rest fit as the code is."""
        alike: dict[tuple[object, ...], list[OnGpu]] = {}
        for gpu in itertools.dropwhile(lambda gpu: gpu.fits is False and not gpu.remedies, self.gpus):
            alike.setdefault((-(-gpu.capacity // GiB), gpu.fits, gpu.remedies), []).append(gpu)
        groups = list(alike.values())
        shown = 2 + max((at for at, group in enumerate(groups) if not group[0].fits), default=-1)
        rest = [gpu.name for group in groups[shown:] for gpu in group]
        larger = [(f"All larger ones, such as {listing(rest[:3])}", "", "fits", "", "")] if rest else []
        return [*map(_row, groups[:shown]), *larger]


def _row(alike: list[OnGpu]) -> tuple[str, ...]:
    first = alike[0]
    outcome = "with remedies" if first.remedies else {True: "fits", False: "runs out", None: "unknown"}[first.fits]
    remedies = " ".join([quoted(first.remedies, 6) + ".", first.cost]) if first.remedies else ""
    peak = size(max(gpu.peak for gpu in alike)) if first.fits is not None else ""
    return ", ".join(gpu.name for gpu in alike), size(first.capacity), outcome, peak, remedies.strip()
