"""What holds tensor memory at one moment."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from gpumagic.record.report import Category, Shaped

UNREACHABLE = "(unreachable)"
FREEZE_NOTE = "_gpumagic_freeze"
"""The attribute in which `%freeze` notes what a parameter was before."""
GARBAGE = "(garbage cycles)"
FAILED_FRAMES = "(frames of the failed call)"
FIGURES = "(open matplotlib figures)"
OUTSIDE_TENSORS = "host"
"""In place of a device, for host memory that no tensor has."""


def as_typed(path: str) -> str:
    """A path as its own code has it: `total` for `total (in validate)`."""
    return path.partition(" (in ")[0]


def root_of(path: str) -> str:
    """The variable that a path begins with."""
    return as_typed(path).partition(".")[0].partition("[")[0]


def is_inside(path: str, outer: str) -> bool:
    return path.startswith((f"{outer}.", f"{outer}["))


Kind = Literal[
    "tensor",
    "container",
    "model",
    "gradients",
    "optimizer",
    "hooks",
    "cache",
    "output",
    "traceback",
    "script",
    "fresh",
    "garbage",
    "unreachable",
]
"""`fresh` is what IPython or an exception holds of the measured cell itself."""


class Location(NamedTuple):
    device: str
    address: int
    size: int


class Storage(NamedTuple):
    device: str
    address: int
    size: int
    role: Category | None = None
    tracked: bool = True
    """False where the memory may be borrowed from NumPy or a file, so that no allocator reports its free."""
    lent: tuple[tuple[int, int], ...] = ()
    """The address and size of each storage that lies inside this one. `size` leaves them out."""
    form: Shaped | None = None
    """The shape of a tensor that fills it. Only large ones have it."""

    @property
    def identity(self) -> tuple[str, int]:
        """The same in every census, for as long as it lives."""
        return self.device, self.address

    @property
    def whole_size(self) -> int:
        return self.size + sum(size for _, size in self.lent)


class Link(NamedTuple):
    """Something of the user's that is part of a reference cycle."""

    form: Literal["method", "closure", "lambda", "frame", "class"]
    name: str


@dataclass(frozen=True)
class Graphs:
    """The autograd graphs behind one holder's tensors."""

    storages: frozenset[int]
    nodes: int
    uses: tuple[int, ...]
    """The numbers of the nodes that use one typical weight. Each run of a model adds at least one."""
    saves_tensors: bool
    ran_backward: bool
    complete: bool = True
    is_opaque: bool = False
    """Whether some nodes do not show what they have saved."""


@dataclass(frozen=True)
class Holding:
    """Tensors that share one path. Storages are indices into the census."""

    path: str
    root: str
    kind: Kind
    storages: frozenset[int]
    tensors: int = 0
    attached: int = 0
    """How many of the tensors have a graph."""
    items: int = 0
    """How many of the container's own entries hold tensors."""
    shown_bytes: int = 0
    """The bytes of the tensors' elements, which is less than their storages for views."""
    most_items: int | None = None
    """A deque's `maxlen`."""
    type_name: str = ""
    weights_of: str | None = None
    """The model whose parameter names are this mapping's keys."""
    graphs: Graphs | None = None
    example: str = ""
    """The full path of one of the tensors: one that has a graph, if any has."""
    scalars: bool = False
    """Whether every tensor that has a graph has one element."""
    is_plain_float: bool = False
    """Whether it is one floating-point tensor that autograd does not follow."""
    aliases: frozenset[str] = frozenset()
    """Other variables' paths to the holder, or to something that contains it."""
    through: Link | None = None
    contents: str = ""
    """For memory outside tensors, what it is: "40 NumPy arrays"."""

    @property
    def is_full(self) -> bool:
        return self.most_items is not None and self.items >= self.most_items

    @property
    def reach(self) -> frozenset[int]:
        return self.storages | self.graphs.storages if self.graphs else self.storages


@dataclass(frozen=True)
class Weights:
    """A module's own parameters."""

    path: str
    model: str
    trainable: bool
    optimized: bool
    gradients: tuple[tuple[str, int], ...]
    """The path and storage of each gradient that no optimizer will read."""
    was_thawed: bool = False
    """Whether they were seen frozen earlier."""


@dataclass(frozen=True)
class Optimizer:
    path: str
    identity: int
    parameters: int
    orphans: int
    """How many of its parameters nothing else names."""


ModuleNames = dict[int, tuple[str, str, int | None]]
"""Path, class and parent, by the id of `internals.modules.identity`."""


@dataclass(frozen=True)
class Census:
    storages: Sequence[Storage] = ()
    holdings: Sequence[Holding] = ()
    """In order of precedence: a shared storage is listed under the first that holds it."""
    also_held: dict[int, frozenset[str]] = field(default_factory=dict)
    """Paths that reach a storage by way of an object inside another holding."""
    weights: Sequence[Weights] = ()
    optimizers: Sequence[Optimizer] = ()
    modules: ModuleNames = field(default_factory=dict)
    gaps: Sequence[str] = ()
    is_whole: bool = True
    outside_tensors: Sequence["Held"] = ()

    def total(self, device: str) -> int:
        return sum(storage.size for storage in self.storages if storage.device == device)


_GRAPH_PRECEDENCE = {"fresh": 1, "output": 2, "traceback": 2, "script": 2, "garbage": 3, "unreachable": 4}


def owners(census: Census) -> dict[int, tuple[Holding, bool]]:
    """Each storage's holding, and whether that reaches it only through a graph."""
    found: dict[int, tuple[Holding, bool]] = {}
    for rank in range(5):
        holdings = [holding for holding in census.holdings if _GRAPH_PRECEDENCE.get(holding.kind, 0) == rank]
        for holding in holdings:
            _claim(found, holding.storages, (holding, False))
        for holding in sorted(holdings, key=lambda holding: -len(holding.reach)):
            _claim(found, holding.graphs.storages if holding.graphs else (), (holding, True))
    return found


def _claim(found: dict[int, tuple[Holding, bool]], storages: Iterable[int], owner: tuple[Holding, bool]) -> None:
    for storage in storages:
        found.setdefault(storage, owner)


class Held(NamedTuple):
    """One holding's part of one device. `holding` is without its storages."""

    bytes: int
    graph_bytes: int
    holding: Holding


def held_by_path(census: Census) -> dict[tuple[str, str], Held]:
    """By path and device. Weights that a holder's graphs only lead to are left out."""
    sizes, graphs, holdings = Counter[tuple[str, str]](), Counter[tuple[str, str]](), {}
    for number, (holding, through_graph) in owners(census).items():
        storage = census.storages[number]
        if not (through_graph and storage.role):
            holdings[key := (holding.path, storage.device)] = holding
            sizes[key] += storage.size
            graphs[key] += storage.size * through_graph
    outside = {(held.holding.path, OUTSIDE_TENSORS): held for held in census.outside_tensors}
    return {key: Held(sizes[key], graphs[key], _emptied(holding)) for key, holding in holdings.items()} | outside


def _emptied(holding: Holding) -> Holding:
    graphs = holding.graphs and replace(holding.graphs, storages=frozenset(), uses=())
    return replace(holding, storages=frozenset(), graphs=graphs)
