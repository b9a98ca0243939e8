"""Tell which rounds of a loop need not be simulated, because an earlier one needed at least as much."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from gpumagic.capture.shapes import tensors_in
from gpumagic.dryrun.world import world
from gpumagic.record.units import MiB

_FEWEST_ROUNDS, _FEWEST_OF_A_KIND = 4, 2
_FEWEST_OPERATORS = 4_000
"""A short loop is simulated in full, so that its results have their real lengths."""
_GROWTH_SHARE, _LEVEL_SHARE = 0.005, 0.01


class Shapes(NamedTuple):
    kinds: tuple[tuple[torch.dtype, int], ...]
    sizes: tuple[int, ...]


def shapes_of(value: Any) -> Shapes:
    """Of the tensors in a batch. Those in an object such as a graph count too."""
    found = [each for _, each in tensors_in("", value, 4)]
    inside = (vars(each).values() for each in _objects_in(value)) if not found else ()
    found += [each for values in inside for _, each in tensors_in("", list(values), 3)]
    return Shapes(tuple((each.dtype, each.dim()) for each in found), tuple(n for each in found for n in each.shape))


def _objects_in(value: Any) -> list[Any]:
    if type(value) in (list, tuple, dict):
        return [each for part in (value.values() if type(value) is dict else value[:16]) for each in _objects_in(part)]
    own = getattr(value, "__dict__", {})
    return [value, *(each for each in own.values() if hasattr(each, "__dict__"))] if own else []


def mode_of(model: nn.Module) -> Hashable:
    """What decides a call's memory, apart from its input."""
    return model.training, torch.is_grad_enabled(), torch.is_autocast_enabled("cuda")


def trainable(model: nn.Module) -> int:
    return sum(each.requires_grad for each in model.parameters())


def level() -> int:
    return sum(card.allocated for card in world.cards)


@dataclass
class _Kind:
    """Rounds that took the same path through the code."""

    seen: list[tuple[Shapes, int]] = field(default_factory=list)
    """With the bytes that were in use as each began."""
    growths: list[int] = field(default_factory=list)
    steps: int = 0


class Repeats:
    """One loop's history. Call `can_skip` for each round, and `finish` after each that was simulated."""

    def __init__(self, what: str) -> None:
        self._what, self._place, self.has_skipped = what, "", False
        self._kinds: defaultdict[Hashable, _Kind] = defaultdict(_Kind)
        self._rounds = self._operators = self._growth_left_out = 0
        self._open: tuple[_Kind, Shapes, int, int, int, int] | None = None

    def can_skip(self, key: Hashable, shapes: Shapes, is_needed: bool = False) -> bool:
        kind = self._kinds[key]
        if not is_needed and world.may_skip and self._is_covered(kind, shapes) and self._can_leave_growth_out(kind):
            self._place, self.has_skipped = self._place or world.place(), True
            world.skip(self._what, 1, kind.steps, self._place)
            return True
        self._open = (kind, shapes, level(), world.host_bytes, world.operators, world.steps.count)
        return False

    def growth(self) -> int:
        """Since the round began."""
        return level() + world.host_bytes - self._open[2] - self._open[3] if self._open else 0

    def finish(self, growth: int | None = None) -> None:
        """`growth` is for a loop whose rounds began before `can_skip` was called."""
        if self._open is not None:
            kind, shapes, before, _, operators, steps = self._open
            kind.seen.append((shapes, before))
            kind.growths.append(self.growth() if growth is None else growth)
            kind.steps = world.steps.count - steps
            self._rounds, self._operators = self._rounds + 1, self._operators + world.operators - operators
            self._open = None

    def _is_covered(self, kind: _Kind, shapes: Shapes) -> bool:
        if self._rounds < _FEWEST_ROUNDS or self._operators < _FEWEST_OPERATORS or len(kind.seen) < _FEWEST_OF_A_KIND:
            return False
        least = level() * (1 - _LEVEL_SHARE) - MiB
        return any(
            before >= least and each.kinds == shapes.kinds and all(map(int.__ge__, each.sizes, shapes.sizes))
            for each, before in kind.seen[::-1]
        )

    def _can_leave_growth_out(self, kind: _Kind) -> bool:
        """A list of losses grows too, but never by enough to matter."""
        total = self._growth_left_out + max(0, min(kind.growths[-3:]))
        if total > _GROWTH_SHARE * world.models[0].capacity:
            return False
        self._growth_left_out = total
        return True
