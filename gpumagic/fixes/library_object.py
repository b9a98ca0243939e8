"""What the rules ask of a library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.fixes.advice import Advice
from gpumagic.fixes.memory_peak import MemoryPeak


@dataclass(frozen=True)
class LibraryObject:
    """One object of a library as it was seen, in plain data, and the changes that it offers in the library's words.

    A general rule checks that a remedy would help, and then asks. None leaves the answer to that rule, and empty advice
    says that the remedy is already in use, or cannot be used.
    """

    name: str
    """The user's expression for the object. Empty if no variable leads to it."""
    places_the_model: ClassVar[bool] = False
    """Whether the library moves the model between devices, so that `%offload` would be undone."""

    def has_layer(self, kind: str) -> bool:
        """Whether the library's own checkpointing would reach modules of this class."""
        return False

    def explain(self, evidence: Evidence, causes: list[Cause]) -> list[Cause]:
        """The causes, with those that it knows better replaced by its own."""
        return causes

    def fix(self, evidence: Evidence, cause: Cause) -> Advice | None:
        return None

    def first(self, peak: MemoryPeak) -> Advice | None:
        """A remedy that goes ahead of the general ones, and has its own preconditions."""
        return None

    def accumulate(self, peak: MemoryPeak, sizes: Sequence[int]) -> Advice | None:
        """`sizes` are the rows that may fit, the most first."""
        return None

    def fewer_rows(self, peak: MemoryPeak, sizes: Sequence[int]) -> Advice | None:
        return None

    def recompute(self, peak: MemoryPeak) -> Advice | None:
        return None

    def mixed_precision(self, peak: MemoryPeak) -> Advice | None:
        return None

    def half_weights(self, peak: MemoryPeak) -> Advice | None:
        return None

    def offload_weights(self, peak: MemoryPeak) -> Advice | None:
        return None

    def lighter_optimizer(self, peak: MemoryPeak) -> Advice | None:
        return None

    def fused_attention(self, peak: MemoryPeak) -> Advice | None:
        return None

    def loss_in_pieces(self, peak: MemoryPeak) -> Advice | None:
        return None

    def shorter_inputs(self, peak: MemoryPeak, length: int) -> Advice | None:
        return None


def library_objects_of(peak: MemoryPeak) -> tuple[LibraryObject, ...]:
    return peak.evidence.library_objects_at(peak.device)


def ask(peak: MemoryPeak, question: Callable[[LibraryObject], Advice | None]) -> Advice | None:
    """The answer of the first library that has one."""
    return next(
        (answer for library_object in library_objects_of(peak) if (answer := question(library_object)) is not None),
        None,
    )
