"""What holds tensor memory at one moment."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpumagic.record.report import Category

UNREACHABLE = "(unreachable)"
GARBAGE = "(garbage cycles)"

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
    "garbage",
    "unreachable",
]


class Storage(NamedTuple):
    device: str
    address: int
    size: int
    role: Category | None = None
    tracked: bool = True
    """Whether PyTorch's allocator will report its free. Memory borrowed from NumPy or a file is not."""


@dataclass(frozen=True)
class Graphs:
    """The autograd graphs behind one holder's tensors."""

    storages: frozenset[int]
    nodes: int
    passes: int
    """How many runs of the model they record, judged by how often each weight is used."""
    saves_tensors: bool
    """Whether part of them still waits for a backward pass."""
    steps: int
    """How many of the last few steps, counted back without a gap, added nodes to them."""
    complete: bool = True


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
    bounded: bool = False
    type_name: str = ""
    weights_of: str | None = None
    """The model whose parameter names are this mapping's keys."""
    graphs: Graphs | None = None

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


@dataclass(frozen=True)
class Optimizer:
    path: str
    parameters: int
    orphans: int
    """How many of its parameters nothing else names."""


@dataclass(frozen=True)
class Census:
    storages: Sequence[Storage] = ()
    holdings: Sequence[Holding] = ()
    """In order of precedence: a shared storage is listed under the first that holds it."""
    also_held: dict[int, frozenset[str]] = field(default_factory=dict)
    """Paths that reach a storage by way of another holding's objects."""
    weights: Sequence[Weights] = ()
    optimizers: Sequence[Optimizer] = ()
    gaps: Sequence[str] = ()

    def total(self, device: str) -> int:
        return sum(storage.size for storage in self.storages if storage.device == device)
