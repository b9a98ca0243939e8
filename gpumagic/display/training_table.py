"""What was trained, by module: the outermost ones whose weights all fared alike."""

import math
from collections import defaultdict
from collections.abc import Sequence

from gpumagic.display.outline import label_of
from gpumagic.record.report import Reason, Weight
from gpumagic.record.units import amount, listing
from gpumagic.record.weight_paths import covering

HEADINGS = ("what was trained", "weights", "", "rate", "moved")
_MOST_ROWS = 10
_WORDS: dict[Reason, str] = {
    "optimizer": "trained",
    "statistics": "statistics changed",
    "written": "changed by other code",
    "frozen": "frozen",
    "unused": "unchanged: did not run",
    "no-gradient": "unchanged: no gradient",
    "no-optimizer": "unchanged: in no optimizer",
    "zero-rate": "unchanged: its rate is 0",
    "rounded-away": "unchanged: updates round away",
    "not-a-parameter": "unchanged: no parameter",
}


def rows(weights: Sequence[Weight]) -> list[tuple[str, ...]]:
    alike: defaultdict[tuple[object, ...], list[Weight]] = defaultdict(list)
    for weight in weights:
        if weight.reason != "constant":
            rate = weight.rate if weight.changed is not False else None
            alike[weight.reason, weight.is_buffer, rate, weight.source].append(weight)
    found = []
    for group in list(alike.values())[:_MOST_ROWS]:
        own = [weight.path for weight in group]
        others = {weight.path for weight in weights if weight.is_buffer == group[0].is_buffer}
        names = listing([f"`{path}`" for path in covering(own, others.difference(own))], 3)
        found.append((names, amount(sum(weight.elements for weight in group)), outcome(group), *_figures(group)))
    more = (
        [(f"{len(alike) - _MOST_ROWS:,} more in `report.training`", "", "", "", "")] if len(alike) > _MOST_ROWS else []
    )
    return [HEADINGS, *found, *more] if found else []


def outcome(group: Sequence[Weight]) -> str:
    first = group[0]
    words = _WORDS[first.reason] + (" (values not seen)" if first.changed is None and first.reason != "frozen" else "")
    return f"{words}, flag set on {label_of(first.source)}" if first.source else words


def in_brief(weights: Sequence[Weight]) -> str:
    """For a row of the panel."""
    parameters = [weight for weight in weights if not weight.is_buffer]
    reasons = dict.fromkeys(weight.reason for weight in parameters)
    if list(reasons) == ["optimizer"] and (moved := _figures(parameters)[1]):
        return f"moved {moved}"
    if len(reasons) > 1 and "optimizer" in reasons:
        return "partly trained"
    return ", ".join(map(_WORDS.__getitem__, reasons))


def _figures(group: Sequence[Weight]) -> tuple[str, str]:
    known = [weight for weight in group if weight.changed and weight.moved is not None and not weight.is_buffer]
    total = sum(weight.elements for weight in known)
    moved = math.sqrt(sum((weight.moved or 0) ** 2 * weight.elements for weight in known) / total) if total else None
    rate = group[0].rate if group[0].reason in ("optimizer", "zero-rate", "rounded-away") else None
    return "" if rate is None else f"{rate:.3g}", "" if moved is None else f"{float(f'{100 * moved:.2g}'):g}%"
