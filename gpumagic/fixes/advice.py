"""What a rule answers."""

from collections.abc import Sequence
from typing import NamedTuple

from gpumagic.record.changes import Change, Cost, Edit


class Advice(NamedTuple):
    changes: Sequence[Change] = ()
    """Alternatives, the best first."""
    words: str = ""
    """What no edit can do for the user. It follows the first change's sentence."""


def change(
    kind: str,
    cost: Cost,
    reason: str,
    *edits: Edit | None,
    saves: int | None = None,
    caveat: str = "",
    target: str = "",
) -> list[Change]:
    """Empty if one of the edits could not be written."""
    written = tuple(filter(None, edits))
    if not written or len(written) < len(edits):
        return []
    return [Change(kind, cost, reason, written, saves, caveat, target=target)]
