"""The finished report. Its fields are the saved format, so a new field needs a default and none may go.

Sizes are bytes, unknown is None, steps count from 1, and lines count as the editor shows them.
"""

from dataclasses import dataclass, field
from typing import Literal

from gpumagic.record.changes import Change
from gpumagic.record.units import plural

FORMAT = 1
HOST = "cpu"
_LARGE_RISE, _BYTES_TO_START = 32 << 20, 20 << 20

Category = Literal["parameters", "gradients", "optimizer", "activations", "temporaries", "other"]
CATEGORIES: tuple[Category, ...] = ("parameters", "gradients", "optimizer", "activations", "temporaries", "other")
WEIGHTS: tuple[Category, ...] = ("parameters", "gradients", "optimizer")
Phase = Literal["forward", "backward", "optimizer"]
Stage = Literal["training", "evaluation", "prediction", "generation"]
StepKind = Literal["optimizer", "backward", "module"]
Severity = Literal["problem", "note"]
NextRead = Literal["now", "backward", "later", "never"]


@dataclass(frozen=True)
class Source:
    """A line outside installed libraries. `cell` is the execution count, for a notebook cell."""

    file: str
    cell: int | None
    line: int
    text: str


@dataclass(frozen=True)
class Shaped:
    """`count` tensors of one shape and dtype. `bytes` is the size of each."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    count: int = 1


@dataclass(frozen=True)
class Group:
    """Large tensors of one instant that one line made alike. None is what was not seen."""

    bytes: int
    count: int
    shape: tuple[int, ...] | None
    dtype: str | None
    category: Category
    line: int | None
    source: Source | None
    operator: str | None
    module: str | None
    """The class of the modules that made them, if that is one, or else the path of a module around them all."""
    holder: str | None
    next_read: NextRead | None
    is_copy: bool = False
    """Whether they are copies of other tensors on the same device."""
    words: str = ""
    """Where they come from and what becomes of them, as a phrase."""


@dataclass(frozen=True)
class Parts:
    parameters: int
    gradients: int
    optimizer: int
    activations: int
    temporaries: int
    other: int

    def items(self) -> list[tuple[Category, int]]:
        return [(category, getattr(self, category)) for category in CATEGORIES]

    @property
    def total(self) -> int:
        return sum(count for _, count in self.items())


@dataclass(frozen=True)
class Moment:
    step: int | None
    bytes: int
    parts: Parts
    line: int | None = None
    source: Source | None = None
    phase: Phase | None = None
    stage: Stage | None = None
    steps_before: int | None = None
    """Outside training there is no `step`. This many had been taken."""
    is_micro_batch: bool = False
    """Whether `step` counts backward passes whose gradients add up."""

    @property
    def when(self) -> str:
        """Such as "step 3", or "evaluation after step 4"."""
        if self.stage in (None, "training"):
            return f"{'micro-batch' if self.is_micro_batch else 'step'} {self.step:,}" if self.step else ""
        return f"{self.stage} after step {self.steps_before:,}" if self.steps_before else f"{self.stage}"


@dataclass(frozen=True)
class LineShare:
    """What one line had made of the fullest moment. `line` is the cell's line that led to `source`."""

    line: int | None
    source: Source | None
    bytes: int
    parts: Parts


@dataclass(frozen=True)
class ModuleShare:
    """What a module and its submodules had of the fullest moment. Parents come before their children."""

    path: str
    kind: str
    depth: int
    bytes: int
    parts: Parts


@dataclass(frozen=True)
class Point:
    """The fullest moment in a slice of the detailed window; `parts` follows CATEGORIES."""

    step: int | None
    parts: tuple[int, ...]


@dataclass(frozen=True)
class Sample:
    """The counters after the detailed window. `high` is the most since the previous sample, where known."""

    step: int | None
    bytes: int
    high: int | None


@dataclass(frozen=True)
class Timeline:
    detail: tuple[Point, ...] = ()
    later: tuple[Sample, ...] = ()


@dataclass(frozen=True)
class Process:
    pid: int
    bytes: int | None


@dataclass(frozen=True)
class WholeGpu:
    """The whole GPU as nvidia-smi sees it. this_process = tensors + cache + context."""

    uuid: str
    used: int | None
    this_process: int | None
    other_processes: int | None
    name: str = ""
    total: int | None = None
    free: int | None = None
    tensors: int | None = None
    cache: int | None = None
    context: int | None = None
    others: tuple[Process, ...] = ()
    unknown_because: str | None = None
    is_integrated: bool = False
    """Whether it shares the host's memory."""


@dataclass(frozen=True)
class Resident:
    """The process's resident set. The peak is sampled, so it is a lower bound."""

    start: int
    peak: int
    end: int
    available: int


@dataclass(frozen=True)
class Children:
    """Child processes of one kind. `name` is the command, where they have their own.

    The sizes leave out what a forked process shares with its parent. They are sampled, so `peak` is a lower bound.
    """

    kind: Literal["loader", "pool", "command"]
    name: str
    count: int
    start: int
    peak: int
    end: int
    gpu_peak: int | None = None
    """None where NVML does not list them."""
    line: int | None = None

    @property
    def rise(self) -> int:
        return self.peak - self.start

    @property
    def is_large(self) -> bool:
        """Whether they grew by more than any process needs to start."""
        return self.rise >= _LARGE_RISE + _BYTES_TO_START * self.count or bool(self.gpu_peak and not self.start)

    @property
    def label(self) -> str:
        if self.kind == "command":
            return f"`{self.name}`"
        return plural(self.count, self.name, f"{self.name}es" if self.kind == "pool" else "")


@dataclass(frozen=True)
class Device:
    start: int | None
    peak: int | None
    end: int | None
    reserved_peak: int | None
    capacity: int | None
    peak_line: int | None
    peak_source: Source | None
    peak_step: int | None
    at_peak: Parts | None
    fullest_seen: Moment | None
    card: WholeGpu | None
    exact: bool = True
    rss: Resident | None = None
    lines: tuple[LineShare, ...] = ()
    modules: tuple[ModuleShare, ...] = ()
    timeline: Timeline = field(default_factory=Timeline)
    inherited: int | None = None
    """The part of the peak that was there before the cell began."""
    tensors: tuple[Shaped, ...] = ()
    """The largest at the fullest moment, as far as their shapes were seen."""
    inputs: tuple[Shaped, ...] = ()
    """What the model was given then. `usual_inputs` is what it got in most steps, where that differs."""
    usual_inputs: tuple[Shaped, ...] = ()
    is_idle: bool = False
    """For a GPU: the cell neither allocated nor freed anything on it."""
    groups: tuple[Group, ...] = ()
    grows_with: str = ""
    """A sentence on which size the largest tensors grow with."""


@dataclass(frozen=True)
class Failure:
    """The device at the instant that an allocation failed."""

    device: str
    requested: int | None
    free: int | None
    moment: Moment
    module: str | None = None
    lines: tuple[LineShare, ...] = ()
    modules: tuple[ModuleShare, ...] = ()
    inherited: int | None = None
    tensors: tuple[Shaped, ...] = ()
    inputs: tuple[Shaped, ...] = ()
    usual_inputs: tuple[Shaped, ...] = ()
    request: Shaped | None = None
    """A tensor of the size that was refused, worked out from the failing line's operands."""
    groups: tuple[Group, ...] = ()
    grows_with: str = ""
    needed: int | None = None
    """The peak on a GPU without a limit, where that was simulated."""


@dataclass(frozen=True)
class Holder:
    """`bytes` includes `graph_bytes`, the part that is alive only through autograd graphs."""

    path: str
    device: str
    bytes: int
    graph_bytes: int | None
    what: str = ""
    shared_with: tuple[str, ...] = ()


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    device: str | None
    line: int | None
    source: Source | None
    step: int | None
    holder: str | None
    bytes: int | None
    message: str
    fix: str
    growth_per_step: int | None = None
    full_at_step: int | None = None
    changes: tuple[Change, ...] = ()
    """Ways to fix it, the best first. `fix` describes the first."""

    @property
    def is_failure(self) -> bool:
        """An out-of-memory error that the program survived is only a note."""
        return (self.code, self.severity) == ("out-of-memory", "problem")

    @property
    def is_fault(self) -> bool:
        """Whether it should be put right even in a cell that fits. Other findings only show where memory goes."""
        if self.code in ("graph-retained", "needless-graph", "stale-variables"):
            return True
        is_waste = self.code in ("tensors-retained", "garbage-cycles", "unused-gradients")
        is_problem = self.severity == "problem"
        return (is_waste and (is_problem or bool(self.growth_per_step))) or (
            is_problem and self.bytes is None and self.code != "out-of-memory"
        )


Reason = Literal[
    "optimizer",
    "statistics",
    "written",
    "frozen",
    "unused",
    "no-gradient",
    "no-optimizer",
    "zero-rate",
    "rounded-away",
    "not-a-parameter",
    "constant",
]


@dataclass(frozen=True)
class Weight:
    """A parameter, a buffer, or a plain tensor that looks like a weight."""

    path: str
    changed: bool | None
    reason: Reason
    rate: float | None
    moved: float | None
    """How far a sample of it moved, as a share of its size."""
    source: Source | None
    """The line that last set its `requires_grad`."""
    elements: int = 0
    is_buffer: bool = False


@dataclass(frozen=True)
class CellText:
    """The measured code. `lines[0]` is line number `first`."""

    file: str = ""
    first: int = 1
    lines: tuple[str, ...] = ()
    is_script: bool = False


@dataclass(frozen=True)
class Baseline:
    """The earlier report that this one was compared with."""

    name: str
    report: "Record"


@dataclass(frozen=True)
class Record:
    format: int
    simulated: bool
    steps: int | None
    devices: dict[str, Device]
    holders: tuple[Holder, ...]
    findings: tuple[Finding, ...]
    step_kind: StepKind | None = None
    seconds: float | None = None
    error: str | None = None
    cell: CellText = field(default_factory=CellText)
    detail_ended: str | None = None
    gaps: tuple[str, ...] = ()
    failure: Failure | None = None
    notices: tuple[str, ...] = ()
    """What gpumagic did, or what the reader must know to trust the figures."""
    is_complete: bool = True
    """False for a prediction that did not see the whole cell."""
    faults: tuple[str, ...] = ()
    """The traceback of each fault in gpumagic that left a gap."""
    children: tuple[Children, ...] = ()
    host_holders: tuple[Holder, ...] = ()
    """What holds host memory outside tensors: arrays, images, text and figures."""
    host_growth: int | None = None
    """How far the process's own memory rose outside tensors. It is None where that is too little to tell of."""
    baseline: Baseline | None = None
    assumptions: tuple[str, ...] = ()
    """For a prediction: what was assumed that could change a size. With any, it is not known to fit."""
    training: tuple[Weight, ...] = ()
