"""What every trainer's advice about its batch has in common."""

from collections.abc import Callable, Sequence

from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.arguments import Maker, in_words, set_arguments
from gpumagic.fixes.rules.batches import MIXED
from gpumagic.fixes.strain import Strain

Wanted = Callable[[int], Sequence[tuple[Maker, dict[str, str]]]]
"""From a batch size, the arguments that set it."""


def accumulated(strain: Strain, batch: int, effective: int, sizes: Sequence[int], wanted: Wanted) -> Advice:
    """Only divisors of the batch keep the effective batch."""
    most = max(1, sizes[0] * batch // (strain.batch or batch))
    divisors = [each for each in range(min(most, batch - 1), 0, -1) if batch % each == 0]
    mixes, changes = bool(strain.call and strain.call.mixes_rows), []
    caveat = f"The effective batch stays {effective:,}." + f" {MIXED}" * mixes
    for rows in divisors:
        reason = f"The activations of {batch:,} rows were alive at once. Now a step takes them {rows:,} at a time."
        edits = set_arguments(strain.evidence, *wanted(rows))
        changes += change("accumulate", "numbers" if mixes else "slower", reason, *edits, caveat=caveat)
    words = [*(in_words(*each) for each in wanted(divisors[0])), caveat] if divisors and not changes else []
    return Advice(changes, " ".join(words))
