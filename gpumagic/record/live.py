"""What the live view and the line under each cell show."""

from dataclasses import dataclass

from gpumagic.record.report import WholeGpu


@dataclass(frozen=True)
class Dial:
    """The host is described as a GPU with no tensors, cache or context."""

    name: str
    whole_gpu: WholeGpu
    utilisation: int | None


@dataclass(frozen=True)
class Movement:
    device: str
    change: int
    peak: int | None


@dataclass(frozen=True)
class CellMovement:
    number: int | None
    first_line: str
    movements: tuple[Movement, ...]
