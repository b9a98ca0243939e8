"""What watching a cell yields, before any interpretation. Times are nanoseconds on one clock."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpumagic.record.report import Card, Category, CellText, Phase, Resident, Sample

BEFORE = 0
"""The birth time of a block that is older than the cell."""
NEVER = 2**63 - 1
"""The end of something that had not ended when the detailed window closed."""
NO_MODULE = -1


class Site(NamedTuple):
    """Where the program was: the innermost line in the cell, and the innermost line outside libraries."""

    line: int | None = None
    file: str | None = None
    file_line: int = 0
    module: int = NO_MODULE
    phase: Phase | None = None


class Label(NamedTuple):
    category: Category
    module: int = NO_MODULE


class Block(NamedTuple):
    address: int | None
    size: int
    born: int
    freed: int
    site: Site | None
    label: Label | None


class Span(NamedTuple):
    start: int
    end: int


class Call(NamedTuple):
    """A call of a module from outside any module. `weight` is the bytes of its parameters."""

    start: int
    end: int
    kind: str
    weight: int
    with_grad: bool


class ModuleName(NamedTuple):
    path: str
    kind: str
    parent: int


class SourceFile(NamedTuple):
    cell: int | None
    lines: Sequence[str]


@dataclass(frozen=True)
class Detail:
    """Every block of one device during the window. An event is a block's index, inverted (~) for its free."""

    blocks: Sequence[Block]
    events: Sequence[int]
    peak: int
    """The counter's own peak over the window, which the blocks must reproduce."""


@dataclass(frozen=True)
class DeviceTrace:
    start: int | None
    peak: int | None
    end: int | None
    peak_after_steps: int | None
    """How many optimizer steps were complete at the peak."""
    reserved_peak: int | None = None
    capacity: int | None = None
    exact: bool = True
    card: Card | None = None
    rss: Resident | None = None
    detail: Detail | None = None
    later: Sequence[Sample] = ()


@dataclass(frozen=True)
class Activity:
    """What the program did during the window."""

    optimizer_steps: Sequence[int] = ()
    backwards: Sequence[Span] = ()
    calls: Sequence[Call] = ()
    collections: Sequence[Span] = ()
    epochs: Sequence[int] = ()
    """When a statement of the cell, a backward pass or an optimizer step began or ended."""
    modules: Sequence[ModuleName] = ()


@dataclass(frozen=True)
class Trace:
    devices: dict[str, DeviceTrace]
    optimizer_steps: int
    activity: Activity
    cell: CellText
    sources: dict[str, SourceFile]
    seconds: float
    detail_ended: str | None
    """Why the window closed early. None when it covered the whole cell."""
    error: str | None = None
    step_marks: Sequence[int] = field(default=())
    """Autograd's node counter at the start of the cell and after each of the last few steps."""
