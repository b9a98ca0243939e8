"""Apply the cheapest change, simulate the result, and go on until the cell fits."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Sequence

from gpumagic.api.fix_trials import Outcome, Trials
from gpumagic.display.fixed_cell import Step
from gpumagic.fixes import patching
from gpumagic.record.changes import Change
from gpumagic.record.report import Finding

_MOST_CHANGES, _MOST_TRIALS = 6, 30
_LEAST_GAIN, _TIGHTER = 0.02, 0.95


class Search:
    def __init__(self, trials: Trials, start: Outcome, defined: Collection[str]) -> None:
        self._trials, self._defined, self.first = trials, defined, start
        self.best = start
        self.steps: list[Step] = []
        self.unused: list[tuple[Change, int]] = []
        """What would have made it fit, but loses a variable. With the peak."""
        self.fits_in_pieces = False
        self._tried: dict[tuple[str, ...], Outcome] = {}
        self._before: list[Outcome] = []

    def run(self) -> None:
        while len(self.steps) < _MOST_CHANGES and self._trials.count < _MOST_TRIALS:
            if self._mend() or (self.best.excess > 0 and self._shrink()):
                continue
            if self.best.excess > 0:
                return
            if not self.best.result.is_complete and not self._trials.are_long:
                self._look_further()
                continue
            self.fits_in_pieces = self._trials.fits_in_pieces(self.best)
            if self.fits_in_pieces:
                return
            self._trials.tighten(self.best.peak * _TIGHTER)
            if self.steps and self.steps[-1].change.cost != "none":  # Choose a stronger one in its place.
                self.best, _ = self._before.pop(), self.steps.pop()
            self.best = self._trials.judged(self.best)
        self.fits_in_pieces = self.best.excess <= 0 and self._trials.fits_in_pieces(self.best)

    def _look_further(self) -> None:
        self._trials.are_long = True
        self._tried.clear()
        if (longer := self._trials.run(self.best.version, "the whole run")).result.trace:
            self.best, self.first = longer, self.first if self.steps else longer

    def _mend(self) -> bool:
        """End one leak. That counts even where the part of the run that was simulated is too short to show much."""
        for finding in (each for each in self.best.findings if each.is_fault and each.bytes is not None):
            for change in (each for each in finding.changes if each.cost in ("none", "slower")):
                after = self._try(change)
                if after and not any(_is_the_same(each, finding) for each in after.findings):
                    self._take(change, after)
                    return True
        return False

    def _shrink(self) -> bool:
        """Among the changes of one cost, take one that is enough, or else the one that gains most."""
        for cost, changes in itertools.groupby(self.best.remedies, lambda each: each.cost):
            by_kind: dict[str, list[Change]] = {}
            for change in changes:
                by_kind.setdefault(change.kind, []).append(change)
            gains: list[tuple[Change, Outcome]] = []
            for forms in by_kind.values():
                gains += filter(None, [self._weakest_that_fits(forms)])
                if gains and gains[-1][1].excess <= 0:
                    break
            least = min(_LEAST_GAIN * self.best.peak, self.best.excess)
            gains = [pair for pair in gains if self.best.excess - pair[1].excess >= least]
            if cost == "variables":
                self.unused += [(change, after.peak) for change, after in gains]
            elif gains:
                self._take(*min(gains, key=lambda pair: pair[1].excess))
                return True
        return False

    def _weakest_that_fits(self, forms: Sequence[Change]) -> tuple[Change, Outcome] | None:
        """Or else the strongest. Where the first try is far off, the forms in between are not worth a try."""
        found, pending = None, list(forms)
        while pending and self._trials.count < _MOST_TRIALS:
            change = pending.pop(0)
            if (after := self._try(change)) is None:
                break
            if found and after.excess >= found[1].excess:
                return found
            found = change, after
            gain = self.best.excess - after.excess
            if after.excess <= 0 or (gain <= 0 and len(pending) < len(forms) - 1):
                break
            pending = pending[-1:] if after.excess > gain else pending
        return found

    def _try(self, change: Change) -> Outcome | None:
        """None if it breaks the cell, or changes how many steps it takes."""
        before = self.best
        version = patching.patched(before.text, change.edits, self._trials.read, self._defined, before.version.files)
        if version is None or version == before.version:
            return None
        if (key := (*version.lines, *map(str, version.files.values()))) not in self._tried:
            self._tried[key] = self._trials.run(version, f"trying {change.kind}")
        after = self._trials.judged(self._tried[key])
        same_steps = None in (after.steps, self.first.steps) or after.steps == self.first.steps
        is_idle = _codes(after.findings) - _codes(before.findings) >= {"nothing-trained"}
        return after if after.result.trace and same_steps and not is_idle else None

    def _take(self, change: Change, after: Outcome) -> None:
        lines = [line for edit in change.edits for line in patching.difference(self._lines_of(edit.file), edit)]
        self.steps.append(Step(dataclasses.replace(change, saves=max(0, self.best.peak - after.peak)), tuple(lines)))
        self._before.append(self.best)
        self.best = after

    def _lines_of(self, file: str) -> Sequence[str]:
        return self.best.version.files.get(file) or self._trials.read(file).lines


def _is_the_same(one: Finding, other: Finding) -> bool:
    is_as_large = 2 * (one.bytes or 0) > (other.bytes or 0)
    return (one.code, one.holder, one.device) == (other.code, other.holder, other.device) and is_as_large


def _codes(findings: Iterable[Finding]) -> set[str]:
    return {each.code for each in findings}
