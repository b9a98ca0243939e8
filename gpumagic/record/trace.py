"""What watching a cell yields, before any interpretation. Times are nanoseconds on one clock."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gpumagic.record.census import Census, Held
from gpumagic.record.report import Category, CellText, Children, Phase, Resident, Sample, Shaped, Stage, WholeGpu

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
    in_replica: bool = False

    @property
    def source_line(self) -> tuple[str | None, int]:
        return self.file, self.file_line

    @property
    def lines_only(self) -> "Site":
        return Site(self.line, self.file, self.file_line)


class Label(NamedTuple):
    category: Category
    module: int = NO_MODULE


WORKSPACE = Label("temporaries")
"""What cuBLAS takes for one call. It would make any small layer look large."""


class Origin(NamedTuple):
    """The operator that made a block, which is empty for one from before the cell, and the tensor in it."""

    operator: str
    form: Shaped


class Sighting(NamedTuple):
    """A tensor that filled the block at this address then: a module's input or output, or one saved for backward."""

    time: int
    device: str
    address: int
    form: Shaped


class Block(NamedTuple):
    address: int | None
    size: int
    born: int
    freed: int
    site: Site | None
    label: Label | None
    origin: Origin | None = None
    reads: tuple[int, ...] | None = None
    """When operators read it. Like the origin, only a simulation sees this, and only of large blocks."""


class Span(NamedTuple):
    start: int
    end: int


class Backward(NamedTuple):
    start: int
    end: int
    keeps_graph: bool
    next_node: int
    """Autograd numbers its nodes in order of creation. This is the number that the next one would get."""
    stack: tuple["Line", ...] = ()


Line = tuple[str, int]
"""A file, and a line as the editor shows it."""


class LossGraph(NamedTuple):
    nodes: Sequence[int]
    saved: Sequence[Sighting]


class LibraryState(NamedTuple):
    """What the libraries were doing. Each object is a `fixes.library_object.LibraryObject`."""

    stage: Stage | None = None
    library_objects: tuple[Any, ...] = ()


class Call(NamedTuple):
    """A call of a module from outside any module. `weight` is the bytes of its parameters."""

    start: int
    end: int
    module: int
    weight: int
    with_grad: bool
    nodes: range
    site: Site
    training: bool = True
    inputs: tuple[Shaped, ...] = ()
    output: Shaped | None = None
    """Only where that is one tensor."""
    stack: tuple[Line, ...] = ()
    """The user's lines that led to it, outermost first."""
    column: int | None = None
    """Where the user's expression that called it ends. None if a library called it."""
    mixes_rows: bool = False
    """Whether it has BatchNorm in training mode."""
    stage: Stage | None = None
    library_objects: tuple[Any, ...] = ()


class Boundary(NamedTuple):
    """A moment that comes round again: the end of an optimizer step, of a loop's round, or the start of a call."""

    kind: Literal["step", "loop", "call"]
    site: Site = Site()


class Reading(NamedTuple):
    """`held` is by path and device. It is None where memory had not risen, or no look could be afforded."""

    round: int
    time: int
    level: int
    has_risen: bool
    held: dict[tuple[str, str], Held] | None


class Rounds(NamedTuple):
    boundary: Boundary
    total: int
    readings: tuple[Reading, ...]


class FreezeFault(NamedTuple):
    kind: Literal[
        "misspelt-flag",
        "flag-on-module",
        "decayed-mask",
        "shared-weight",
        "unregistered",
        "made-in-forward",
    ]
    module: int
    detail: str = ""
    site: Site | None = None


class FlagSet(NamedTuple):
    site: Site
    value: bool
    backwards: int
    """How many backward passes had run."""


class Watched(NamedTuple):
    """One tensor of a model that ran. `changed` is None where its values are not known."""

    module: int
    name: str
    kind: Literal["parameter", "buffer", "plain"]
    elements: int
    changed: bool | None
    moved: float | None = None
    was_written: bool = False
    """By its version, which `.data` does not raise, and which a write of the same values does."""
    is_trainable: bool = False
    has_gradient: bool = False
    has_signal: bool = False
    """Whether a gradient was seen to be other than zero."""
    rate: float | None = None
    """The highest of its group. None if no optimizer that stepped has it, and NaN if that has no plain rate."""
    is_warming_up: bool = False
    is_statistic: bool = False
    is_ours: bool = False
    """Whether `%freeze` has dealt with it."""
    looks_random: bool = False
    is_in_a_library: bool = False
    flags: tuple[FlagSet, ...] = ()


class Scene(NamedTuple):
    """The frames of a failed allocation."""

    inputs: tuple[Shaped, ...] = ()
    operands: tuple[tuple[Shaped, ...], ...] = ()
    """The tensors of the innermost frames, innermost first."""
    dtype: str = ""
    """The one that a new layer was getting."""
    libraries: LibraryState = LibraryState()


TorchAction = Literal["builds", "moves", "loads", "copies", "restores", "packs", "clears", "checkpoints"]
"""What a line did: made weights, moved them, read a file, made a deep copy, called `load_state_dict`, set hooks on
saved tensors, called `zero_grad`, or used reentrant checkpointing."""


class ModuleName(NamedTuple):
    path: str
    kind: str
    parent: int
    called_as: str = ""
    """For a model that `path` reaches at the cell's end, its name at its first call."""


class ScriptOption(NamedTuple):
    """A switch or a whole number that a script's `argparse` parser has, with the value that it got."""

    flag: str
    value: int
    help: str


class SourceFile(NamedTuple):
    cell: int | None
    lines: Sequence[str]
    failed_at: int | None = None
    """For an earlier cell, the line of its error."""


@dataclass(frozen=True)
class Detail:
    """Every block of one device during the window. An event is a block's index, inverted (~) for its free."""

    blocks: Sequence[Block]
    events: Sequence[int]
    peak: int | None
    """The counter's own peak over the window, which the blocks must reproduce. None if it was not read in time."""
    end: int = NEVER
    """When the window last closed, unless that was at the end of the cell."""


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
    whole_gpu: WholeGpu | None = None
    rss: Resident | None = None
    detail: Detail | None = None
    later: Sequence[Sample] = ()
    retries: int = 0
    """How often the allocator had to empty its cache to find room."""
    older: frozenset[int] = frozenset()
    """The addresses of the blocks that existed before the cell."""
    is_idle: bool = False
    pooled: int = 0
    """The unused bytes in private pools, such as those of CUDA graphs."""
    tunes_convolutions: bool = False
    peak_site: Site | None = None
    """For a device that has only counters."""


@dataclass(frozen=True)
class Shortage:
    """An allocation that failed, and the device at that instant."""

    device: str
    time: int
    site: Site
    after_steps: int
    requested: int | None = None
    free: int | None = None
    allocated: int | None = None
    reserved: int | None = None
    largest_cached: int | None = None
    expandable: bool = False
    limited_to: int | None = None
    """The process's own cap, where `set_per_process_memory_fraction` set one."""
    pooled: int = 0
    origin: Origin | None = None


IdleCause = Literal["frozen", "cleared", "other-model", "unknown"]


@dataclass(frozen=True)
class OptimizerRun:
    """One optimizer's steps. An idle step is one on which none of its parameters had a gradient."""

    identity: int
    kind: str
    steps: int
    idle_steps: int = 0
    first_idle: int | None = None
    idle_site: Site | None = None
    idle_cause: IdleCause = "unknown"


@dataclass(frozen=True)
class Activity:
    """What the program did during the window."""

    optimizer_steps: Sequence[int] = ()
    backwards: Sequence[Backward] = ()
    calls: Sequence[Call] = ()
    collections: Sequence[Span] = ()
    epochs: Sequence[int] = ()
    """When a statement of the cell, a backward pass or an optimizer step began or ended."""
    modules: Sequence[ModuleName] = ()
    sites: frozenset[Site] = frozenset()
    listings: frozenset[tuple[Site, int]] = frozenset()
    """Where a DataParallel replica was asked for its parameters, and which module that was."""
    end: int = NEVER
    traced: bool = True
    """False when lines, module calls and backward passes could not be followed."""
    pauses: Sequence[Span] = ()
    """When the window was closed, before it opened again."""
    steps_at_reopening: Sequence[int] = ()
    used: frozenset[int] = frozenset()
    """The start of each call whose graph a backward pass ran through, or may have."""
    forms: frozenset[tuple[int, Shaped]] = frozenset()
    """The shapes that modules returned, and with `NO_MODULE`, that graphs saved."""
    time_first: frozenset[tuple[int, ...]] = frozenset()
    """The length and the batch of each sequence that a layer without `batch_first` was given."""
    sightings: Sequence[Sighting] = ()
    actions: frozenset[tuple[TorchAction, Site]] = frozenset()
    freeze_faults: Sequence[FreezeFault] = ()

    def sites_where(self, *actions: TorchAction) -> list[Site]:
        return [site for action, site in self.actions if action in actions]


class DataObjects(NamedTuple):
    """The largest container of Python objects in a data set. `bytes` is estimated from a sample."""

    path: str
    entries: int
    entry_type: str
    bytes: int


class ChildTrace(NamedTuple):
    children: Children
    site: Site
    command: tuple[str, ...] = ()
    copied: int | None = None
    """For forked processes: the part of their peak that is copies of the parent's pages."""
    data: DataObjects | None = None


class HostTrace(NamedTuple):
    """The host's memory, apart from what PyTorch's allocator reports."""

    mapped: int = 0
    """How far the resident part of libraries and other mapped files rose. The system can take that back."""
    new_modules: int = 0
    started_cuda: bool = False
    site: Site | None = None
    """Where the resident set rose most."""
    children: Sequence[ChildTrace] = ()
    readings: Sequence[Reading] = ()
    """Taken by the clock, so also in loops that are not followed."""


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
    step_nodes: Sequence[int] = ()
    """Autograd's next node number before and after each of the most recent optimizer steps."""
    first_node: int = 0
    optimizers: Sequence[OptimizerRun] = ()
    weights: Sequence[Watched] = ()
    shortage: Shortage | None = None
    was_caught: bool = False
    """Whether `error` is another one, which came while the shortage was being handled."""
    caught: Shortage | None = None
    """The last failed allocation after which the program went on."""
    error_site: Site | None = None
    idle_gpus: dict[str, int] = field(default_factory=dict)
    """The room on GPUs that this process has not used."""
    follows_shortage: bool = False
    """Whether the last error before this run was a lack of memory too."""
    refused_flag: bool = False
    """Whether the error is PyTorch's refusal to change `requires_grad` on a tensor that is not a leaf."""
    rounds: Sequence[Rounds] = ()
    scene: Scene = field(default_factory=Scene)
    reassigned: Census = field(default_factory=Census)
    """What the variables that the cell assigns held when it began."""
    goal: dict[str, int] = field(default_factory=dict)
    """For a simulation on GPUs without a limit: the bytes that each really has."""
    needed: int | None = None
    """For a simulation that ran out of memory: its peak on GPUs without a limit, or the least that is known."""
    is_fragmented: bool = False
    """For such a simulation: whether some block would have found no room there."""
    earlier: Sequence[SourceFile] = ()
    """The notebook's earlier cells, oldest first."""
    libraries: LibraryState = field(default_factory=LibraryState)
    """Of the user's variables at the end."""
    allocator_function: str = ""
    """How code changes the allocator's settings in this PyTorch."""
    host: HostTrace = field(default_factory=HostTrace)
    platform: str = field(default_factory=lambda: sys.platform)
