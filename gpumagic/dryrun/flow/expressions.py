"""Watch the expressions of the user's code in which a number decides something: comparisons, lookups and calls.

The rewritten code passes their operands and results through here. That shows which conditions rest on guesses, and
which could come out otherwise in a later round of a loop.
"""

import numbers
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from gpumagic.dryrun.flow import conditions
from gpumagic.dryrun.gpu.tensor import Simulated, for_real
from gpumagic.dryrun.world import world


@dataclass(eq=False)
class Expression:
    name: str
    code: str
    file: str
    line: int
    part: int | None = None
    """The id of the test or assignment that it is in, which a loop may be able to work out ahead."""
    is_loop_test: bool = False
    can_add_work: bool = True
    """False for the test of a branch that only leaves the loop."""
    is_stateful: bool = False
    """Whether it can give another result for the same operands, as `next` does."""
    operands: list[Any] = field(default_factory=list)
    outcomes: set[bool] = field(default_factory=set)

    @property
    def words(self) -> str:
        return f"`{self.code}` on {world.name_place(self.file, self.line)}"


class ExpressionListener(Protocol):
    def see(self, expression: Expression, operands: tuple[Any, ...], result: Hashable) -> None: ...


table: list[Expression] = []
listeners: list[ExpressionListener] = []
"""The rounds that are running."""


@contextmanager
def unheard() -> Iterator[None]:
    """For a loader's own code. What it makes is judged by its shapes."""
    paused, listeners[:] = listeners[:], []
    try:
        yield
    finally:
        listeners[:] = paused


def operand(number: int, value: Any) -> Any:
    if (listeners or world.has_guessed) and (plain := _plain(value)) is not None:
        table[number].operands.append(plain)
    return value


def result(number: int, value: Any) -> Any:
    """Of a lookup, a call or a division. A float is no size, and is watched where it is compared or rounded."""
    expression = table[number]
    if expression.operands or expression.is_stateful:
        operands = _taken(expression)
        if not isinstance(value, float):
            world.floats_decide |= world.has_guessed and any(isinstance(operand, float) for operand in operands)
            _tell(expression, operands, _outline(value))
    return value


def compared(number: int, value: Any) -> Any:
    """Of a comparison, or of any other test. A trial may be told to take the other side."""
    expression = table[number]
    if not expression.operands:
        return value
    operands = _taken(expression)
    if (plain := _plain(value)) is None:
        return value
    outcome = bool(plain)
    if world.has_guessed and not any(isinstance(operand, str) for operand in operands):
        world.floats_decide |= any(isinstance(operand, float) for operand in operands)
        outcome = conditions.decide(expression.name, expression.words, outcome, expression.is_loop_test, operands)
    expression.outcomes.add(outcome)
    _tell(expression, operands, outcome)
    return value if outcome == bool(plain) else outcome


def growing(number: int, items: Any) -> Any:
    """A list that is added to. If rounds are skipped, what is later made of its tensors is too small."""
    if type(items) is list and items and _plain(items[-1]) is None:
        _tell(table[number], (f"{len(items)} items",), None)
    return items


def _taken(expression: Expression) -> tuple[Any, ...]:
    operands = tuple(expression.operands)
    expression.operands.clear()
    return operands


def _tell(expression: Expression, operands: tuple[Any, ...], outcome: Hashable) -> None:
    for listener in listeners:
        listener.see(expression, operands, outcome)


def _plain(value: Any) -> Any:
    """A number or a text, in whatever form it comes. None for anything else."""
    kind = type(value)
    if kind in (int, float, bool, str):
        return value
    if kind is torch.Tensor and not value.dim() and not value.is_meta and not isinstance(value, Simulated):
        with for_real():
            return value.item()
    if kind.__module__ == "numpy" and (isinstance(value, numbers.Real) or kind.__name__.startswith("bool")):
        return value.item()
    return None


def _outline(value: Any) -> Hashable:
    """As much of a result as could decide a size."""
    if isinstance(value, torch.Tensor):
        return tuple(value.shape)
    return type(value).__name__ if (plain := _plain(value)) is None else plain
