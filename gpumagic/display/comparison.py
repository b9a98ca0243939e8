"""One report beside an earlier one."""

import re
from typing import NamedTuple

from gpumagic.display import html, text
from gpumagic.display.outline import Focus, Outline
from gpumagic.display.shown import Shown
from gpumagic.record.census import is_inside
from gpumagic.record.report import CATEGORIES, Finding, Record
from gpumagic.record.units import signed, size

_MOST_MODULES = 8


class Difference(NamedTuple):
    name: str
    before: int | None
    after: int | None

    @property
    def change(self) -> str:
        if self.before is None or self.after is None:
            return "unknown"
        if self.after == self.before:
            return "no change"
        # Neither a small change nor a nearly complete one should round to a misleading whole.
        percent = max(round(100 * self.after / self.before) - 100, -99 if self.after else -100) if self.before else 0
        return signed(self.after - self.before) + (f" ({percent:+}%)" if 0 < abs(percent) < 1000 else "")


class Pair(NamedTuple):
    """One device in both reports."""

    before: Focus
    after: Focus

    @property
    def peak(self) -> Difference:
        name = self.after.name if self.before.name == self.after.name else f"{self.before.name} → {self.after.name}"
        return Difference(name, self.before.device.peak, self.after.device.peak)

    @property
    def categories(self) -> list[Difference]:
        moments = (self.before.moment, self.after.moment)
        rows = [
            Difference(name, *(getattr(moment.parts, name) if moment else None for moment in moments))
            for name in CATEGORIES
        ]
        return [row for row in rows if row.before or row.after]

    @property
    def origins(self) -> list[Difference]:
        """Shown only where a run began with much more or less than the other."""
        inherited = Difference("inherited", self.before.details.inherited, self.after.details.inherited)
        if inherited.before is None or inherited.after is None:
            return []
        is_different = 20 * abs(inherited.after - inherited.before) > max(self.peak.before or 0, self.peak.after or 0)
        return [Difference("made by the run", self.before.made, self.after.made), inherited] if is_different else []

    @property
    def modules(self) -> list[Difference]:
        if not (self.before.modules and self.after.modules):
            return []
        before, after = ({module.path: module.bytes for module in focus.modules} for focus in self)
        rows = [Difference(path, before.get(path, 0), after.get(path, 0)) for path in before | after]
        moves = {row: abs((row.after or 0) - (row.before or 0)) for row in rows}
        largest = max(moves.values())
        changed = [row for row in rows if 100 * moves[row] > largest]
        # A parent that only repeats one child's change adds nothing.
        told = [
            row
            for row in changed
            if not any(is_inside(inner.name, row.name) and moves[inner] >= 0.9 * moves[row] for inner in changed)
        ]
        chief = sorted(told, key=lambda row: -moves[row])[:_MOST_MODULES]
        return sorted(chief, key=lambda row: re.sub(r"\d+", lambda number: number[0].zfill(6), row.name))


class Comparison(Shown):
    def __init__(self, before: Record, after: Record, name: str) -> None:
        self._name, self._records = name, (before, after)
        self.labels = [
            f"{label} (predicted)" if record.simulated else label for label, record in ((name, before), ("now", after))
        ]
        earlier, later = Outline(before), Outline(after)
        known = {focus.name: focus for focus in earlier.devices}
        ordered = sorted(later.devices, key=lambda focus: focus is not later.main)
        self.pairs = [Pair(known[focus.name], focus) for focus in ordered if focus.name in known]
        if earlier.main and later.main and later.main.name not in known:
            self.pairs.insert(0, Pair(earlier.main, later.main))
        # A run that stopped early may not have come to a finding's cause.
        self.gone = [] if _why_stopped(after) else _only_in(before, after)
        self.new = [finding for finding in _only_in(after, before) if finding.is_failure or not _why_stopped(before)]

    @property
    def verdict(self) -> str:
        if not self.pairs:
            return f"Nothing to compare with `{self._name}`"
        (before, after), peak = self.pairs[0], self.pairs[0].peak
        origin = "" if before.name == after.name else f" on {before.name}"
        figures = f"from {size(peak.before)}{origin} to {size(peak.after)} on {after.name}"
        stopped = [_why_stopped(record) for record in self._records]
        if stopped[1]:
            also = f"`{self._name}` {stopped[0]}" if stopped[0] else f"`{self._name}` ran to its end"
            return f"This run {stopped[1]}, and {also}. The peaks show only how far each got"
        if stopped[0]:
            return (
                f"`{self._name}` {stopped[0]}. This run got to its end, "
                f"with a peak of {size(peak.after)} on {after.name}"
            )
        own = next((f". What the run itself made: {difference.change}" for difference in self.pairs[0].origins), "")
        return f"Against `{self._name}`, the peak went {figures}: {peak.change}{own}"

    @property
    def is_fair(self) -> bool:
        """Whether a difference is a saving."""
        return not any(map(_why_stopped, self._records))

    @property
    def caveat(self) -> str:
        moments = [_moment_of(focus) for focus in self.pairs[0]] if self.pairs else []
        if len(set(moments)) < 2:
            return ""
        return f"The breakdowns are of different moments: `{self._name}` {moments[0]}, and now {moments[1]}."

    def _text(self) -> str:
        rows = [("", *self.labels, "change" if self.is_fair else "")]
        for pair in self.pairs:
            inside = [
                row._replace(name=f"  {row.name}")
                for row in (*pair.origins, *pair.categories, *(pair.modules if pair is self.pairs[0] else ()))
            ]
            rows += [
                (row.name, size(row.before), size(row.after), row.change if self.is_fair else "")
                for row in (pair.peak, *inside)
            ]
        findings = [
            f"{word}: {finding.code}{f' ({finding.holder})' if finding.holder else ''}"
            for word, some in (("Gone", self.gone), ("New", self.new))
            for finding in some
        ]
        return text.joined(
            [text.paragraph(self.verdict), text.table(rows, right=[1, 2]), text.paragraph(self.caveat), findings]
        )

    def _repr_html_(self) -> str:
        return html.render("comparison.html", comparison=self)


def _why_stopped(record: Record) -> str:
    if record.failure:
        return "ran out of memory" + (f" in {when}" if (when := record.failure.moment.when) else "")
    if record.error:
        return f"was stopped by {record.error.partition(':')[0]}"
    return "" if record.is_complete else "was not simulated to its end"


def _moment_of(focus: Focus) -> str:
    return focus.when if focus.moment else "has none"


def _only_in(one: Record, other: Record) -> list[Finding]:
    def key(finding: Finding) -> tuple[str, str | None]:
        return finding.code, None if finding.code == "out-of-memory" else finding.holder

    return [finding for finding in one.findings if key(finding) not in set(map(key, other.findings))]
