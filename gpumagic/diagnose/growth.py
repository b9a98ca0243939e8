"""Which holders grew from round to round, and were still growing when their loop ended."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from gpumagic.diagnose import thresholds
from gpumagic.record.census import OUTSIDE_TENSORS, Held
from gpumagic.record.trace import Reading, Rounds

Key = tuple[str, str]
"""A holder's path, and a device."""
Point = tuple[int, int]
"""A round, and the bytes then."""


@dataclass(frozen=True)
class Grown:
    device: str
    held: Held
    """At its largest."""
    rate: int
    loop: Rounds
    is_gone: bool
    """Whether it had been released by the end of the cell."""


def growing_holders(loops: list[Rounds], final: dict[Key, Held], new: dict[Key, int], failed: bool) -> list[Grown]:
    """`final` is from the end of the cell, and `new` has the part of that which the cell made."""
    found: dict[Key, Grown] = {}
    bounded: set[Key] = set()
    for loop in sorted(loops, key=lambda loop: (loop.boundary.kind != "step", -loop.total)):
        seen = {key for reading in loop.readings for key in reading.held or ()}
        for key in seen - found.keys():
            if grown := _measured(loop, key, final.get(key), failed):
                found[key] = grown
            elif loop.boundary.kind == "step" and not failed:
                bounded.add(key)
        for key in final.keys() - seen - found.keys():
            if grown := _inferred(loop, key, final[key], new.get(key, 0)):
                found[key] = grown
    return [grown for key, grown in found.items() if key not in bounded]


def _points(loop: Rounds, key: Key) -> Iterator[tuple[int, Held | None]]:
    last = None
    for reading in loop.readings:
        if reading.held is not None:
            yield reading.round, (last := reading.held.get(key))
        elif last and not reading.has_risen and key[1] != OUTSIDE_TENSORS:  # That can grow into freed memory.
            yield reading.round, last


def _measured(loop: Rounds, key: Key, final: Held | None, failed: bool) -> Grown | None:
    seen = list(_points(loop, key))
    held = next((held for _, held in seen[::-1] if held), None)
    points = [(number, held.bytes if held else 0) for number, held in seen]
    if held is None or (len(points) > 2 and len({size for _, size in points}) == 1):
        return None
    is_gone = final is None or 2 * final.bytes < held.bytes
    if final and not is_gone and loop.total > points[-1][0]:
        points.append((loop.total, final.bytes))
    drops = [at for at, (a, b) in enumerate(pairwise(points), 1) if b[1] < 0.9 * a[1]]
    if drops and not failed:  # It is emptied now and then.
        return None
    points = points[drops[-1] if drops else 0 :]
    if final and not is_gone:
        held = final
    if held.holding.kind == "tensor":  # To come into being is not to grow.
        points = [point for point in points if point[1]] or points
    if not _keeps_growing(points, max(held.holding.items, 1) if held.holding.kind != "tensor" else None):
        return None
    return Grown(key[1], held, (points[-1][1] - points[0][1]) // (points[-1][0] - points[0][0]), loop, is_gone)


def _keeps_growing(points: list[Point], entries: int | None) -> bool:
    """A ring or a trimmed list stops for longer than it took to gain one entry."""
    rises = sum(b[1] > a[1] for a, b in pairwise(points))
    if points[-1][0] < thresholds.FEWEST_ENTRIES or rises < min(2, len(points) - 1) or len(points) < 2 or not rises:
        return False
    full_at = next(number for number, size in points if size >= 0.98 * points[-1][1])
    return points[-1][0] - full_at <= 1.5 * full_at / (entries or full_at)


def _inferred(loop: Rounds, key: Key, final: Held, new: int) -> Grown | None:
    """No look reaches a comprehension's list. But it has an entry for each round, and memory rose by its size."""
    first, *_, before_last, last = loop.readings[0], *loop.readings
    rate = (last.level - first.level) // max(1, last.round - first.round)
    is_rising = last.level > before_last.level and loop.total >= thresholds.FEWEST_ENTRIES
    matches = abs(final.holding.items - loop.total) <= 1 and 0.5 * new <= rate * loop.total <= 2 * new
    return Grown(key[1], final, new // loop.total, loop, False) if is_rising and matches and new else None


class Rising(NamedTuple):
    device: str
    held: Held
    rise: int
    seconds: float


def rising_holders(readings: Sequence[Reading]) -> list[Rising]:
    """From looks taken by the clock: the holders that grew at least twice, never shrank, and grew lately."""
    found = []
    latest = readings[-1].held if readings else None
    for key, held in (latest or {}).items():
        sizes = [reading.held[key].bytes if reading.held and key in reading.held else 0 for reading in readings]
        changes = [after - before for before, after in pairwise(sizes) if before]
        rise, rises = held.bytes - sizes[0], sum(change > 0 for change in changes)
        is_steady = rises >= 2 and min(changes) >= -0.1 * held.bytes and max(changes[-2:]) > 0
        if is_steady and rise >= thresholds.NOTEWORTHY_BYTES and not held.holding.is_full:
            found.append(Rising(key[1], held, rise, (readings[-1].time - readings[0].time) / 1e9))
    return sorted(found, key=lambda rising: -rising.rise)
