"""Tell which rounds of a loop need not be simulated, because an earlier one needed at least as much."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from gpumagic.capture.calls.shapes import tensors_in
from gpumagic.dryrun.flow import expressions
from gpumagic.dryrun.flow.expressions import Expression
from gpumagic.dryrun.world import world
from gpumagic.record.units import MiB

_FEWEST_ROUNDS, _FEWEST_OF_A_KIND = 4, 2
_FEWEST_OPERATORS = 4_000
"""A short loop is simulated in full, so that its results have their real lengths."""
_GROWTH_SHARE, _LEVEL_SHARE = 0.005, 0.01
_PATIENCE = 200_000
"""The operators for which a patient trial waits to see what later rounds do."""


class Shapes(NamedTuple):
    kinds: tuple[tuple[torch.dtype, int], ...]
    sizes: tuple[int, ...]

    def covers(self, other: "Shapes") -> bool:
        return self.kinds == other.kinds and all(map(int.__ge__, self.sizes, other.sizes))


def shapes_of(value: Any) -> Shapes:
    """Of the tensors in a batch. Those in an object such as a graph count too."""
    found = [tensor for _, tensor in tensors_in("", value, 4)]
    inside = (vars(holder).values() for holder in _objects_in(value)) if not found else ()
    found += [tensor for values in inside for _, tensor in tensors_in("", list(values), 3)]
    return Shapes(
        tuple((tensor.dtype, tensor.dim()) for tensor in found), tuple(n for tensor in found for n in tensor.shape)
    )


def _objects_in(value: Any) -> list[Any]:
    if type(value) in (list, tuple, dict):
        return [
            inner for part in (value.values() if type(value) is dict else value[:16]) for inner in _objects_in(part)
        ]
    own = getattr(value, "__dict__", {})
    return [value, *(member for member in own.values() if hasattr(member, "__dict__"))] if own else []


def mode_of(model: nn.Module) -> Hashable:
    """What decides a call's memory, apart from its input."""
    return model.training, torch.is_grad_enabled(), torch.is_autocast_enabled("cuda")


def trainable(model: nn.Module) -> int:
    return sum(weight.requires_grad for weight in model.parameters())


@dataclass
class _Round:
    shapes: Shapes
    level: int
    host_bytes: int
    volume: int
    operators: int
    steps: int
    growth: int = 0


class Repeats:
    """One loop's history. Call `can_skip` for each round, and `finish` after each that was simulated.

    A finished round has what it added to each count, apart from `level`, which is what it began with.
    """

    def __init__(self, what: str, name: str = "") -> None:
        self.name = name or what
        self._what, self._place, self.has_skipped = what, "", False
        self._kinds: defaultdict[Hashable, list[_Round]] = defaultdict(list)
        """The rounds that took the same path through the code."""
        self._rounds = self._operators = 0
        self._is_erratic = False
        """Whether a round has needed more than one that looked the same."""
        self._open: tuple[list[_Round], _Round, Collection[int], bool] | None = None
        self._heard: set[Expression] = set()
        self._first: dict[Expression, tuple[tuple[Any, ...], Hashable]] = {}
        self._moving: set[Expression] = set()
        self._settled: set[Expression] = set()

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def can_skip(
        self,
        key: Hashable,
        shapes: Shapes,
        is_needed: bool = False,
        foreseen: Collection[int] = (),
        is_whole: bool = True,
    ) -> bool:
        """`foreseen` has the parts of the loop's body that are worked out ahead.

        Unless a round `is_whole`, a loop inside it may skip some of its work.
        """
        rounds, unforeseen = self._kinds[key], self._unforeseen()
        is_waiting = bool(unforeseen) and world.course.is_patient and world.operators < _PATIENCE
        is_covered = world.may_skip and not (is_needed or is_waiting) and self._is_covered(rounds, shapes)
        if world.decide(f"skip {self.name}", is_covered) and rounds:
            self._place, self.has_skipped = self._place or world.place(), True
            world.skip(self._what, 1, rounds[-1].steps, self._place)
            world.growth_left_out += _growth(rounds)
            for moving in unforeseen:
                world.unforeseen[moving.name] = f"{moving.words} goes on as it began, in the rounds that were skipped"
            return True
        now = _Round(shapes, world.level(), world.host_bytes, _volume(), world.operators, world.steps.count)
        self._open, self._heard = (rounds, now, foreseen, is_whole), set()
        if self not in expressions.listeners:
            expressions.listeners.append(self)
        return False

    def see(self, expression: Expression, operands: tuple[Any, ...], result: Hashable) -> None:
        """Where a number that differs between rounds gave the same result so far, a later round may get another."""
        if expression in self._heard or self._open is None:
            return
        self._heard.add(expression)
        _, now, foreseen, _ = self._open
        if expression.part in foreseen or not expression.can_add_work:
            return
        if expression not in self._first:
            self._first[expression] = (operands, result)
            return
        first_operands, first_result = self._first[expression]
        pairs = zip(operands, first_operands, strict=False)
        if result != first_result and not expression.outcomes:
            self._settled.add(expression)
        elif expression.is_stateful or any(new != old and new not in now.shapes.sizes for new, old in pairs):
            self._moving.add(expression)

    def _unforeseen(self) -> list[Expression]:
        """A test whose two sides were both taken has nothing left to show."""
        moving = self._moving - self._settled
        return [
            expression
            for expression in moving
            if len(expression.outcomes) < 2 and expression.name not in world.course.guessed
        ]

    def growth(self) -> int:
        """Since the round began."""
        return world.level() + world.host_bytes - self._open[1].level - self._open[1].host_bytes if self._open else 0

    def finish(self, growth: int | None = None) -> None:
        """`growth` is for a loop whose rounds began before `can_skip` was called."""
        if self._open is None:
            return
        rounds, now, _, is_whole = self._open
        now.growth, now.volume = self.growth() if growth is None else growth, _volume() - now.volume
        now.operators, now.steps = world.operators - now.operators, world.steps.count - now.steps
        alike = [earlier.volume for earlier in rounds if earlier.shapes.covers(now.shapes)]
        self._is_erratic |= is_whole and bool(alike[1:]) and now.volume > max(alike[1:])  # The first also sets up.
        rounds.append(now)
        self._rounds, self._operators, self._open = self._rounds + 1, self._operators + now.operators, None
        if self in expressions.listeners:
            expressions.listeners.remove(self)

    def _is_covered(self, rounds: list[_Round], shapes: Shapes) -> bool:
        """A list of losses grows too, but never by enough to matter."""
        if self._rounds < _FEWEST_ROUNDS or self._operators < _FEWEST_OPERATORS or len(rounds) < _FEWEST_OF_A_KIND:
            return False
        if world.ignores_growth:
            return any(earlier.shapes.covers(shapes) for earlier in reversed(rounds))
        if self._is_erratic or world.growth_left_out + _growth(rounds) > _GROWTH_SHARE * world.models[0].capacity:
            return False
        least = world.level() * (1 - _LEVEL_SHARE) - MiB
        return any(earlier.level >= least and earlier.shapes.covers(shapes) for earlier in reversed(rounds))


def _growth(rounds: list[_Round]) -> int:
    return max(0, min(earlier.growth for earlier in rounds[-3:]))


def _volume() -> int:
    return sum(gpu.volume for gpu in world.gpus)
