"""A fix as data. It is part of the saved format, and the sentences that describe it are made from it."""

from dataclasses import dataclass
from typing import Literal

Cost = Literal["none", "slower", "numbers", "variables"]
COSTS: tuple[Cost, ...] = ("none", "slower", "numbers", "variables")
"""Cheapest first: the same results, the same results more slowly, other results, and a variable that is lost."""
SAME_RESULTS: tuple[Cost, ...] = ("none", "slower")
Proof = Literal["same", "rounding", "differs"]
Form = Literal["replace", "before", "after", "wrap", "remove", "command", "pass"]
ROWS_REHEARSED = 3
"""`%recompute --rows` first runs a module on so many rows at once, to see whether they affect each other."""


@dataclass(frozen=True)
class Edit:
    """Lines `first` to `last` of a file or a cell become `text`. To insert, `last` is one less than `first`."""

    file: str
    first: int
    last: int
    text: str
    form: Form
    code: str
    """What is new, without the indentation."""
    place: str
    """Where that goes, as in "line 4 of cell 2". Empty for the top of the measured cell."""


@dataclass(frozen=True)
class Change:
    kind: str
    cost: Cost
    reason: str
    edits: tuple[Edit, ...]
    saves: int | None = None
    """The bytes that it should save. In a checked fix, the bytes by which it lowered the simulated peak."""
    caveat: str = ""
    proof: Proof | None = None
    """What comparing two simulations showed. Without one, `cost` is only what the change is expected to cost."""
    target: str = ""
    """What a remedy is applied to, where there is a choice."""

    @property
    def family(self) -> tuple[str, str]:
        """Ever stronger forms of one remedy share it: more of a list's blocks, or fewer rows at a time."""
        return self.kind, self.target
