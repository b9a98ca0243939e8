"""What every trainer's advice about its batch has in common."""

from collections.abc import Callable, Sequence

from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.fixes.rules.batches import within_a_batch
from gpumagic.record.changes import Edit
from gpumagic.record.units import plural

SetBatch = Callable[[int], tuple[list[Edit | None], str]]
"""From a batch size, the edits that set it, and the same in words."""


def accumulated(
    peak: MemoryPeak, batch: int, effective: int, sizes: Sequence[int], setting: SetBatch, also: str = ""
) -> Advice:
    """Only divisors of the batch keep the effective batch. `also` is what else the library knows to change."""
    most = max(1, sizes[0] * batch // (peak.batch or batch))
    changes, words = [], ""
    for rows in range(min(most, batch - 1), 0, -1):
        if batch % rows != 0:
            continue
        effect = within_a_batch(peak, rows, batch) or f"The loss then sees {plural(rows, 'row')} at a time."
        caveat = f"The effective batch stays {effective:,}. That changes the numbers. {effect} {also}".strip()
        reason = f"The activations of {batch:,} rows were alive at once. Now a step takes them {rows:,} at a time."
        edits, said = setting(rows)
        changes += change("accumulate", "numbers", reason, *edits, caveat=caveat)
        words = words or f"{said} {caveat}"
    return Advice(changes, "" if changes else words)
