"""One device's memory during the detailed window, at any instant."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.categories import Categories
from gpumagic.diagnose.step_numbers import StepNumbers
from gpumagic.record.report import CATEGORIES, Category, Parts, Point
from gpumagic.record.trace import BEFORE, NEVER, Block, Detail, Site


@dataclass(frozen=True)
class Instant:
    time: int
    site: Site | None
    blocks: list[tuple[Block, Category]]

    @cached_property
    def bytes(self) -> int:
        return sum(block.size for block, _ in self.blocks)


def parts_of(sizes: Iterator[tuple[int, Category]], total: int | None = None) -> Parts:
    """With `total`, the rounding that the blocks do not explain is absorbed, by `other` where it can be."""
    sums = dict.fromkeys(CATEGORIES, 0)
    for size, category in sizes:
        sums[category] += size
    if total is not None:
        excess = sum(sums.values()) - total
        for category in sorted(CATEGORIES, key=lambda category: (category != "other", -sums[category])):
            taken = min(excess, sums[category])
            sums[category], excess = sums[category] - taken, excess - taken
    return Parts(**sums)


class MemoryHistory:
    """Position 0 is the start of the cell, and position n is just after the nth event."""

    def __init__(self, detail: Detail, categories: Categories, steps: StepNumbers) -> None:
        self.blocks, self._events, self._steps = detail.blocks, detail.events, steps
        self.end = detail.end
        self.categories = [categories.of(block) for block in detail.blocks]
        sizes = [block.size for block in detail.blocks]
        self._older = [index for index, block in enumerate(detail.blocks) if block.born == BEFORE]
        changes = (sizes[event] if event >= 0 else -sizes[~event] for event in detail.events)
        self.levels = list(accumulate(changes, initial=sum(sizes[index] for index in self._older)))
        self.times = [BEFORE, *(self.blocks[e].born if e >= 0 else self.blocks[~e].freed for e in detail.events)]
        replayed = max(self.levels)
        self.peak = replayed if detail.peak is None else detail.peak
        self.reconciles = abs(replayed - self.peak) <= thresholds.REPLAY_TOLERANCE * self.peak
        self.fullest = self.instant(self.levels.index(replayed))

    def instant(self, position: int) -> Instant:
        events = self._events[:position]
        freed = {~event for event in events if event < 0}
        live = [index for index in (*self._older, *events) if index >= 0 and index not in freed]
        site = self.blocks[events[-1]].site if events and events[-1] >= 0 else None
        return Instant(self.times[position], site, [(self.blocks[index], self.categories[index]) for index in live])

    def fullest_between(self, start: int, end: int) -> Instant | None:
        positions = [position for position, time in enumerate(self.times) if start < time <= end]
        return self.instant(max(positions, key=self.levels.__getitem__)) if positions else None

    def when_refused(self, time: int, site: Site) -> Instant:
        """The host gives no time for a refusal. Unwinding only frees, so go back to the line's last allocation."""
        position = sum(at <= time for at in self.times[1:])
        if time == NEVER:
            last = next((at for at in range(position, 0, -1) if self._events[at - 1] >= 0), None)
            made_at = last and self.blocks[self._events[last - 1]].site
            if last and made_at and made_at.line == site.line:
                position = last
        return self.instant(position)

    @cached_property
    def survivors(self) -> dict[int, Block]:
        """The blocks that were alive when the window closed, by address."""
        return {block.address: block for block in self.blocks if block.freed == NEVER and block.address}

    def points(self, until: int) -> tuple[Point, ...]:
        length = sum(time <= until for time in self.times)
        count = min(thresholds.TIMELINE_POINTS, length)
        edges = [length * slot // count for slot in range(count + 1)]
        wanted = {max(range(a, b), key=self.levels.__getitem__) for a, b in pairwise(edges)}
        columns = [CATEGORIES.index(category) for category in self.categories]
        sums = [0] * len(CATEGORIES)
        for index in self._older:
            sums[columns[index]] += self.blocks[index].size
        points = [Point(self._steps.at(BEFORE), tuple(sums))]
        for position, event in enumerate(self._events, 1):
            index = event if event >= 0 else ~event
            sums[columns[index]] += self.blocks[index].size if event >= 0 else -self.blocks[index].size
            if position in wanted:
                points.append(Point(self._steps.at(self.times[position]), tuple(sums)))
        return tuple(points)
