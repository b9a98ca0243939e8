"""What the child is asked, and what it answers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Literal, NamedTuple

from gpumagic.dryrun.gpu_models import GpuModel
from gpumagic.record.census import Census
from gpumagic.record.report import CellText
from gpumagic.record.trace import LibraryState, ScriptOption, SourceFile, Trace

Segment = tuple[int, tuple[tuple[int | None, int], ...]]
"""A GPU, and the address and size of each block. A free one has no address."""
History = Sequence[tuple[int, int]]
"""What happened on a GPU: an address with the size that was asked for, or with 0 for a free."""

SPARE = 0.015
"""The part of a GPU that an answer leaves unused, since the real allocator will not place every block as ours does."""
NO_LIMIT = 1 << 50
OPERATORS_AT_FIRST = 40_000
"""Most failures come early, so a run without a limit ends its loops after so many."""
FUNCTION = "__simulated__"
"""The name under which a function to simulate travels."""


@dataclass(frozen=True)
class Cell:
    """`python` has the same lines as `text`, with magics turned into calls."""

    text: CellText
    python: str
    number: int | None = None


class Libraries(NamedTuple):
    """Functions of `libraries`, which builds on this package."""

    read: Callable[[Sequence[FrameType], Mapping[str, object]], LibraryState]
    prepare: Callable[[], None]


@dataclass(frozen=True)
class SimulationSetup:
    """What stays the same for every trial."""

    gpus: tuple[GpuModel, ...]
    cells: tuple[Cell, ...]
    """The last is measured. Those before it only set the scene."""
    variables: bytes
    sources: dict[str, SourceFile]
    libraries: Libraries
    bystanders: tuple[tuple[str, int, int, int], ...] = ()
    """Variable, GPU, address and size of each block that was not sent, such as those of a graph."""
    segments: tuple[Segment, ...] = ()
    """Those of the real GPUs, where it is they that are simulated."""
    imports: tuple[str, ...] = ()
    """Libraries that every trial will need."""
    earlier: tuple[SourceFile, ...] = ()
    arrays: tuple[object, ...] = ()
    """The large ones among the variables. They travel through files."""
    defaults: tuple[str, str, bool] = ("float32", "cpu", False)
    """PyTorch's default dtype and device, and `cudnn.benchmark`."""
    ranks: int = 0
    """Of a `torchrun` job. Only the first is simulated."""


@dataclass(frozen=True)
class Course:
    """One way through a cell whose values are guessed. Conditions go by their names."""

    sides: dict[str, bool] = field(default_factory=dict)
    """The conditions that always come out this way."""
    may_skip: bool = True
    is_patient: bool = False
    """Whether a loop whose later rounds might differ is followed for a long while before it is skipped."""
    guessed: frozenset[str] = frozenset()
    """The conditions that are known to rest on guesses. No later round would tell more about those."""
    guess: int | None = None
    """In place of the usual guess, to see what rests on it."""
    outcomes: dict[str, bytes] = field(default_factory=dict)
    """How each condition came out with the usual guess."""


@dataclass
class Condition:
    """One that the user's code met after the first guess."""

    words: str
    is_guess: bool
    outcomes: bytearray = field(default_factory=bytearray)
    operands: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Trial:
    seconds: float
    steps_in_detail: float = 3
    values: dict[str, int | None] = field(default_factory=dict)
    """Variables that keep these values, whatever the cell assigns. With None, one keeps the first that it gets."""
    at_first_call: tuple[str, ...] = ()
    """For a function, which has no cell to edit: lines to run once its model exists."""
    most_operators: float = math.inf
    """After so many, loops end early, and the result is incomplete."""
    spare: float = 0
    """The part of each GPU to leave unused."""
    explain: bool = True
    cells: tuple[Cell, ...] = ()
    """In place of the setup's last."""
    files: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The text to import some of the user's modules from."""
    is_unlimited: bool = False
    course: Course = field(default_factory=Course)
    is_numbered: bool = False
    """Whether to collect `Results`."""
    script: dict[str, bytes] | None = None
    """Another run's decisions on which rounds to skip."""
    ignores_growth: bool = False
    """Skip the rounds of a loop that leaks too. The figures are then too low."""
    arguments: tuple[str, ...] = ()
    """To add to a script's command line."""
    gpus: tuple[GpuModel, ...] = ()
    """In place of the setup's, and as many."""
    candidates: tuple[GpuModel, ...] = ()
    """Other GPUs with the same kernels, for `Result.fits_in`."""


ValueKind = Literal["weight", "tensor", "flag", "setting", "plain", "read"]


class Value(NamedTuple):
    """Two with the same form and number are equal. A flag is a `requires_grad`, and a setting steers later work."""

    kind: ValueKind
    form: str
    """Its type or shape. For a read, what it is in words."""
    number: int
    text: str = ""

    def is_plain(self, type_name: str) -> bool:
        return self.kind == "plain" and self.form == type_name


@dataclass
class Work:
    """Of the rounds that were simulated. The rest are counts of bytes."""

    steps: int = 0
    operators: int = 0
    arithmetic: int = 0
    arithmetic_on_cpu: int = 0
    touched: int = 0
    touched_on_cpu: int = 0
    copied: int = 0
    host_peak: int = 0

    @property
    def seconds(self) -> float:
        """Only to compare plans: at the published speeds of a T4 and of its bus, and at those of a small CPU."""
        on_gpu = self.operators * 5e-6 + self.arithmetic / 8.1e12 + self.touched / 320e9
        return 1e-6 + on_gpu + self.copied / 16e9 + self.arithmetic_on_cpu / 100e9 + self.touched_on_cpu / 20e9


@dataclass(frozen=True)
class Results:
    values: dict[str, Value]
    """By path."""
    kept: frozenset[str]
    """The models, optimizers, trainers and data sets that are still the objects they were before the cell."""
    freed: frozenset[str]
    with_graphs: frozenset[str]


@dataclass(frozen=True)
class Result:
    trace: Trace | None
    census: Census
    notices: tuple[str, ...]
    gaps: tuple[str, ...] = ()
    is_complete: bool = True
    obstacle: str | None = None
    """Why the cell could not be simulated. There are no figures then."""
    faults: tuple[str, ...] = ()
    has_skipped: bool = False
    values: dict[str, object] = field(default_factory=dict)
    rows: int | None = None
    """The rows of the largest data set that a loader took in a single batch."""
    course: Course = field(default_factory=Course)
    conditions: dict[str, Condition] = field(default_factory=dict)
    guesses: tuple[str, ...] = ()
    """Where numbers were guessed that might have decided something."""
    sizes: frozenset[int] = frozenset()
    """Of all that was allocated on the GPUs."""
    unforeseen: dict[str, str] = field(default_factory=dict)
    """By an expression's name: what was assumed of it when rounds were skipped."""
    assumptions: tuple[str, ...] = ()
    """What could change a size, each as it follows "It assumes that"."""
    was_raised: bool = False
    """Whether the obstacle is an error that the user's code raised on purpose."""
    courses: tuple[Course, ...] = ()
    """After they were explored: all that were tried."""
    is_timed_out: bool = False
    results: Results | None = None
    work: Work = field(default_factory=Work)
    finds_room: bool = True
    """On GPUs without a limit: whether the real ones' allocators would have found room for each block."""
    histories: tuple[History, ...] = ()
    """Of each GPU, in a search for a variable's value."""
    script: dict[str, bytes] = field(default_factory=dict)
    fits_in: dict[str, bool | None] = field(default_factory=dict)
    options: tuple[ScriptOption, ...] = ()
    resident: int = 0
    """The real memory that the trial's process had at its end."""

    @property
    def has_run_out(self) -> bool:
        return self.trace is not None and self.trace.shortage is not None

    @property
    def peak(self) -> int:
        """Of the fullest GPU."""
        return max((figures.peak or 0 for figures in self.trace.devices.values()), default=0) if self.trace else 0
