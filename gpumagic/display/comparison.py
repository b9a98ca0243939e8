"""One report beside an earlier one."""

import re
from typing import NamedTuple

from gpumagic.display import html, text
from gpumagic.display.outline import Focus, Outline
from gpumagic.display.shown import Shown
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
            Difference(name, *(getattr(each.parts, name) if each else None for each in moments)) for name in CATEGORIES
        ]
        return [row for row in rows if row.before or row.after]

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
            if not any(_is_inside(inner.name, row.name) and moves[inner] >= 0.9 * moves[row] for inner in changed)
        ]
        chief = sorted(told, key=lambda row: -moves[row])[:_MOST_MODULES]
        return sorted(chief, key=lambda row: re.sub(r"\d+", lambda number: number[0].zfill(6), row.name))


class Comparison(Shown):
    def __init__(self, before: Record, after: Record, name: str) -> None:
        self._name = name
        self.labels = [label + " (predicted)" * record.simulated for label, record in ((name, before), ("now", after))]
        earlier, later = Outline(before), Outline(after)
        known = {focus.name: focus for focus in earlier.devices}
        ordered = sorted(later.devices, key=lambda focus: focus is not later.main)
        self.pairs = [Pair(known[focus.name], focus) for focus in ordered if focus.name in known]
        if earlier.main and later.main and later.main.name not in known:
            self.pairs.insert(0, Pair(earlier.main, later.main))
        self.gone, self.new = _only_in(before, after), _only_in(after, before)

    @property
    def verdict(self) -> str:
        if not self.pairs:
            return f"Nothing to compare with `{self._name}`"
        (before, after), peak = self.pairs[0], self.pairs[0].peak
        origin = "" if before.name == after.name else f" on {before.name}"
        figures = f"from {size(peak.before)}{origin} to {size(peak.after)} on {after.name}"
        return f"Against `{self._name}`, the peak went {figures}: {peak.change}"

    def _text(self) -> str:
        rows = [("", *self.labels, "change")]
        for pair in self.pairs:
            inside = [
                row._replace(name=f"  {row.name}")
                for row in (*pair.categories, *(pair.modules if pair is self.pairs[0] else ()))
            ]
            rows += [(row.name, size(row.before), size(row.after), row.change) for row in (pair.peak, *inside)]
        findings = [
            f"{word}: {each.code}{f' ({each.holder})' if each.holder else ''}"
            for word, some in (("Gone", self.gone), ("New", self.new))
            for each in some
        ]
        return text.joined([[self.verdict], text.table(rows, right=[1, 2]), findings])

    def _repr_html_(self) -> str:
        return html.render("comparison.html", comparison=self)


def _is_inside(path: str, outer: str) -> bool:
    return path.startswith((f"{outer}.", f"{outer}["))


def _only_in(one: Record, other: Record) -> list[Finding]:
    def key(finding: Finding) -> tuple[str, str | None]:
        return finding.code, None if finding.code == "out-of-memory" else finding.holder

    return [finding for finding in one.findings if key(finding) not in set(map(key, other.findings))]
