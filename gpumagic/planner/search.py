"""Apply the cheapest change that is proved to keep the results, simulate that, and go on until the cell fits."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpumagic.display.fixed_cell import ShownChange
from gpumagic.fixes import patching
from gpumagic.fixes.patching import Patched
from gpumagic.fixes.script_options import COMMAND_LINE
from gpumagic.fixes.wording import line_and_place
from gpumagic.planner import costs
from gpumagic.planner.proof import Prover, Verdict
from gpumagic.planner.trials import Outcome, Trials
from gpumagic.record.changes import COSTS, SAME_RESULTS, Change
from gpumagic.record.report import Finding
from gpumagic.record.units import size

_MOST_CHANGES, _MOST_TRIALS = 6, 40
_LEAST_GAIN, _DEARER, _MARGIN = 0.02, 1.5, 1.6
_DEAR_FOR = {"recompute": 1.55, "rows": 2, "line-in-pieces": 2, "logits": 2}
"""These cost a second forward pass. Each is tried beside a change that fits only if that one is this much slower."""
_IN_PIECES = ("rows", "line-in-pieces")
_FOR_ACTIVATIONS = (*_DEAR_FOR, "offload-activations")


class _Taken(NamedTuple):
    change: Change
    lines: tuple[str, ...]
    before: Outcome
    after: Outcome
    verdict: Verdict
    is_confirmed: bool = False

    @property
    def slowdown(self) -> float:
        return costs.slowdown(self.before, self.after)

    @property
    def step(self) -> ShownChange:
        saves = max(0, self.before.peak - self.after.peak) if self.before.peak else self.change.saves
        change = self.verdict.applied_to(self.change)
        price = costs.in_words(self.before, self.after) if change.cost == "slower" else ""
        return ShownChange(
            dataclasses.replace(change, saves=saves, caveat=f"{price} {change.caveat}".strip()), self.lines
        )


class Search:
    def __init__(self, trials: Trials, start: Outcome, keeps_results: bool = False) -> None:
        """With `keeps_results`, it has no last resort: neither other numbers, nor work on the CPU."""
        self._trials, self._prover, self._keeps_results = trials, Prover(trials), keeps_results
        self.first = self.best = start
        self.unused: dict[tuple[str, str], str] = {}
        """By a change's family: why it was not used."""
        self._taken: list[_Taken] = []
        self._passed_over: list[list[_Taken]] = []
        self._tried: dict[str, Outcome] = {}
        self._refused: set[object] = set()
        self._needed: set[tuple[str, int]] = set()

    @property
    def steps(self) -> tuple[ShownChange, ...]:
        return tuple(taken.step for taken in self._taken)

    @property
    def notes(self) -> list[str]:
        """Why changes were not used. Two families may have offered the same one."""
        return list(dict.fromkeys(self.unused.values()))

    @property
    def goal(self) -> dict[str, int]:
        return self._trials.goal

    @property
    def stages(self) -> list[tuple[ShownChange, Outcome]]:
        return [(taken.step, taken.after) for taken in self._taken]

    def each_alone(self) -> Iterator[tuple[Change, Outcome]]:
        """Each kind of remedy in its strongest form, with what it does to the results and what it costs."""
        kinds = set[str]()
        strongest = [forms[-1] for forms in _families(sorted(self.best.remedies, key=self._rank))]
        for at, change in enumerate(strongest):
            if change.kind in kinds:
                continue
            self._look_ahead([change, *(later for later in strongest[at:] if later.kind not in {change.kind, *kinds})])
            if taken := self._try(change):
                kinds.add(taken.change.kind)
                yield taken.step.change, taken.after

    def take_from_report(self, change: Change, version: Patched, lines: tuple[str, ...], may_differ: bool) -> bool:
        """For a fault that only the real run showed. With `may_differ`, other results are the point of the change."""
        after = self._trials.run(version, f"trying {change.kind}", self.best, in_step=not may_differ)
        verdict = self._prover.at_a_glance(self.best, after)
        if not (verdict.is_same or (may_differ and after.result.trace and not verdict.loses_work)):
            self._leave_out(change, verdict)
            return False
        self._keep(_Taken(change, lines, self.best, after, verdict))
        return True

    def run(self, may_add: bool = True) -> None:
        while True:
            can_add = may_add and len(self._taken) < _MOST_CHANGES and len(self._tried) < _MOST_TRIALS
            if can_add and (self._mend() or (self.best.excess > 0 and self._shrink())):
                continue
            if can_add and self.best.excess <= 0 and self._drop_needless():
                continue
            if self.best.excess <= 0 and not self.best.is_explored:
                self._look_further()
            elif not self._confirm():
                return

    def _look_further(self) -> None:
        longer = self._trials.explore(self.best)
        self.best = longer if longer.result.trace else dataclasses.replace(self.best, is_explored=True)
        if not self._taken:
            self.first = self.best

    def _confirm(self) -> bool:
        """Compare each step on all courses. True if one of them, and with it all later ones, had to be taken back."""
        courses = self.best.result.courses or (self.best.result.course,)
        for at, taken in enumerate(self._taken):
            if taken.is_confirmed or not taken.verdict.is_same:
                continue
            verdict = self._prover.in_full(taken.before, taken.after, courses)
            if not verdict.is_same:
                self._leave_out(taken.change, verdict)
                self.best, self._taken[at:] = self._trials.judged(taken.before), []
                return True
            self._taken[at] = taken._replace(is_confirmed=True)
        return False

    def _mend(self) -> bool:
        """End one leak. That counts even where the part of the run that was simulated is too short to show much."""
        for finding in self.best.findings:
            if not finding.is_fault or finding.bytes is None:
                continue
            for change in finding.changes:
                if change.cost not in SAME_RESULTS:
                    continue
                taken = self._try(change)
                if taken and not any(is_the_same(remaining, finding) for remaining in taken.after.findings):
                    self._keep(taken)
                    return True
        return False

    def _shrink(self) -> bool:
        """Of the changes of one rank, take the cheapest that is enough, or else that with most gain for its cost."""
        before, unused = self.best, dict(self.unused)
        ranked = sorted(before.remedies, key=self._rank)
        for (is_last_resort, *_), changes in itertools.groupby(ranked, self._rank):
            if is_last_resort and self._go_back():
                return True
            if is_last_resort and self._keeps_results:
                return False
            gains = self._try_each(_families(changes), ranked)
            least = min(_LEAST_GAIN * before.peak, before.excess)
            if gains := [taken for taken in gains if before.excess - taken.after.excess >= least]:
                self._passed_over += ([*self._taken, taken] for taken in gains)
                self._keep(chosen := max(_affordable(gains), key=_worth))
                if chosen.after.excess <= 0 and chosen.verdict.is_same:  # Nobody misses the others then.
                    self.unused = unused
                return True
        return self._go_back()

    def _try_each(self, families: list[list[Change]], ranked: Sequence[Change]) -> list[_Taken]:
        """A family that cannot gain more than one before it is only tried if it might be cheaper."""
        before = self.best
        gains: list[_Taken] = []
        for at, forms in enumerate(families):
            weakest = forms[0]
            rivals = [option.slowdown for option in gains if _gains_as_much_as(option, weakest)]
            is_likely = at == 0 and (forms[-1].saves or 0) >= before.excess
            if not rivals and not is_likely:
                self._look_ahead(self._likely_next(families[at:], ranked))
            if any(_is_a_part_of(weakest, option) for option in gains):
                continue
            if not rivals or _might_be_cheaper(weakest, before, min(rivals)):
                gains += filter(None, [self._weakest_that_fits(forms)])
        return gains

    def _likely_next(self, families: list[list[Change]], ranked: Sequence[Change]) -> list[Change]:
        """Trials side by side take as long as the slowest, so a quick one gets no company that runs in pieces."""
        now = families[0][0]
        rank = self._rank(now)
        later = (change for change in ranked if self._rank(change) > rank and self._rank(change)[0] == rank[0])
        changes = [forms[0] for forms in (*families, *_families(later))]
        return changes if now.kind in _IN_PIECES else [change for change in changes if change.kind not in _IN_PIECES]

    def _go_back(self) -> bool:
        """A cheap change can stand in the way of a stronger one. So go on from one that came closer than this."""
        usable = (way for way in self._passed_over if not any(self._is_refused(taken.change) for taken in way))
        closest = min(usable, key=lambda way: way[-1].after.excess, default=None)
        if closest is None or closest[-1].after.excess >= self.best.excess:
            return False
        self._passed_over = [way for way in self._passed_over if way is not closest]
        self._taken, self.best = closest, closest[-1].after
        return True

    def _is_refused(self, change: Change) -> bool:
        return not self._refused.isdisjoint([_identity(change), change.family])

    def _rank(self, change: Change) -> tuple[int, ...]:
        """Work moves to the CPU, and a file needs an edit, only where nothing else keeps the results and fits."""
        is_in_a_file = any(
            edit.file[:1] != "<" and self._trials.versions.read(edit.file).cell is None for edit in change.edits
        )
        differs = change.cost not in SAME_RESULTS
        return differs or change.kind == "offload", differs, is_in_a_file, COSTS.index(change.cost)

    def _drop_needless(self) -> bool:
        """If the cell fits without a command that was added before others, choose again from there without it."""
        for at, taken in enumerate(self._taken[:-1]):
            added = {line[2:].strip() for line in taken.lines}
            is_command = taken.change.cost == "slower" and all(edit.form == "command" for edit in taken.change.edits)
            if is_command and (key := (_identity(taken.change), len(self._taken))) not in self._needed:
                self._needed.add(key)
                version = self.best.version.without(added)
                without = self._trials.run(version, "leaving one out", self.best)
                fits = without.result.trace and without.excess <= 0 and version != self.best.version
                if fits and costs.slowdown(self.best, without) <= 1:
                    self._refused.add(taken.change.family)
                    self.best, self._taken[at:] = self._trials.judged(taken.before), []
                    return True
        return False

    def _weakest_that_fits(self, forms: Sequence[Change]) -> _Taken | None:
        """Or else the strongest. Where the first try is far off, the forms in between are not worth a try."""
        found, pending = None, list(forms)
        while pending and len(self._tried) < _MOST_TRIALS:
            if (taken := self._try(pending.pop(0))) is None:
                break
            if found and taken.after.excess >= found.after.excess:
                return found
            if taken.change.kind == "recompute" and taken.after.peak <= min(self._trials.goal.values()):
                pending = pending[-1:]  # Only the gaps can be in the way, and one more block does little for those.
            found, gain = taken, self.best.excess - taken.after.excess
            if taken.after.excess <= 0 or (gain <= 0 and len(pending) < len(forms) - 1):
                break
            pending = _worth_trying(pending, taken, gain)
        return found

    def _look_ahead(self, changes: Sequence[Change]) -> None:
        trials = [
            self._trials.trial_like(self.best, change.cost != "numbers", version, f"trying {changes[0].kind}")
            for change in changes
            if (version := self._version_with(change))
        ]
        if any(change.cost == "numbers" for change in changes):  # A second run tells their differences from noise.
            trials.append(self._trials.comparison(self.best.version, self.best.result.course, self.best.result))
        self._trials.simulator.look_ahead(trials)

    def _version_with(self, change: Change) -> Patched | None:
        """None if it cannot be written, was refused, or is there already."""
        before = self.best.version
        version = self._trials.versions.patched(before, patching.edits_of(change))
        is_there = all(edit.form == "command" and before.has(edit.text) for edit in change.edits)
        is_there |= change.kind == "rows" and any(change.family == taken.change.family for taken in self._taken)
        return None if version == before or is_there or self._is_refused(change) else version

    def _try(self, change: Change) -> _Taken | None:
        """None if it breaks the cell, costs the user's work, or has other results than it was meant to."""
        before, is_meant_to_differ = self.best, change.cost == "numbers"
        if (version := self._version_with(change)) is None:
            return None
        if (key := repr((version, before.version))) not in self._tried:
            self._tried[key] = self._trials.run(version, f"trying {change.kind}", before, not is_meant_to_differ)
        after = self._trials.judged(self._tried[key])
        if after.result.trace is None:
            return None
        if crowded := costs.overflows_the_host(self.first, after):
            self._leave_out(change, Verdict("differs", crowded))
            return None
        verdict = self._prover.at_a_glance(before, after)
        is_idle = "nothing-trained" in {finding.code for finding in after.findings} - {
            finding.code for finding in before.findings
        }
        is_allowed = verdict.is_same or (is_meant_to_differ and not (verdict.loses_work or verdict.freezes or is_idle))
        if not is_allowed or change.cost == "variables":
            has_gained = _lowers_the_peak(before, after) and not after.result.is_timed_out
            self._leave_out(change, verdict, f" The peak would be {size(after.peak)}." if has_gained else "")
            return None
        in_text = [edit for edit in patching.edits_of(change) if edit.file != COMMAND_LINE]
        lines = [line for edit in in_text for line in patching.difference(self._lines_of(edit.file), edit)]
        return _Taken(change, tuple(lines), before, after, verdict)

    def _leave_out(self, change: Change, verdict: Verdict, gain: str = "") -> None:
        self._refused.add(_identity(change))
        why = f"It {verdict.words or 'loses a variable'}" if verdict.proof else f"Not checked: {verdict.words}"
        code, place = line_and_place(change)
        self.unused[change.family] = f"Not used: `{code.splitlines()[-1] if code else 'pass'}` {place}. {why}.{gain}"

    def _keep(self, taken: _Taken) -> None:
        self._taken.append(taken)
        self.best = taken.after

    def _lines_of(self, file: str) -> Sequence[str]:
        return self.best.version.files.get(file) or self._trials.versions.read(file).lines


def _identity(change: Change) -> str:
    """It stays the same when the lines around it move."""
    return repr((change.kind, [edit.code for edit in change.edits], change.reason))


def _families(changes: Iterable[Change]) -> list[list[Change]]:
    found: dict[tuple[str, str], list[Change]] = {}
    for change in changes:
        found.setdefault(change.family, []).append(change)
    return [sorted(forms, key=lambda form: form.saves or 0) for forms in found.values()]


def _worth_trying(stronger: list[Change], tried: _Taken, gain: int) -> list[Change]:
    """What the last try gained for each byte that it was expected to save shows how much more a form must save."""
    if tried.change.saves and gain > 0 and len({form.saves for form in stronger}) > 1:
        needed = tried.change.saves * (1 + _MARGIN * tried.after.excess / gain)
        return [form for form in stronger if (form.saves or 0) >= needed] or stronger[-1:]
    return stronger[-1:] if tried.after.excess > gain else stronger


def _gains_as_much_as(option: _Taken, change: Change) -> bool:
    """It fits, or it has moved the peak into the optimizer's step, where no activations are left to save."""
    peak = option.after.at_peak
    is_in_the_step = peak is not None and peak.site.phase == "optimizer"
    return option.after.excess <= 0 or (is_in_the_step and change.kind in _FOR_ACTIVATIONS)


def _is_a_part_of(change: Change, option: _Taken) -> bool:
    """Expressions come from the outside in. An inner one is only worth a try where the outer gained nothing."""
    is_inside = change.kind == option.change.kind == "line-in-pieces"
    return is_inside and _lowers_the_peak(option.before, option.after)


def _lowers_the_peak(before: Outcome, after: Outcome) -> bool:
    return after.peak < (1 - _LEAST_GAIN) * before.peak


def _might_be_cheaper(change: Change, before: Outcome, slowdown: float) -> bool:
    if change.cost != "slower" or change.kind in _DEAR_FOR:
        return slowdown > _DEAR_FOR.get(change.kind, math.inf)
    return costs.of_a_round_trip(before, change.saves or 0) < slowdown


def _affordable(options: Sequence[_Taken]) -> list[_Taken]:
    """Where a far cheaper change does most of the job, it is better to go on from that one."""
    strong = [option.slowdown for option in options if 4 * option.after.excess <= option.before.excess]
    most = _DEARER * min(strong, default=math.inf)
    return [option for option in options if option.slowdown <= most]


def _worth(taken: _Taken) -> tuple[bool, float]:
    fits, gain = taken.after.excess <= 0, taken.before.excess - max(0, taken.after.excess)
    return fits, gain / taken.slowdown


def is_the_same(one: Finding, other: Finding) -> bool:
    is_as_large = 2 * (one.bytes or 0) > (other.bytes or 0)
    return (one.code, one.holder, one.device) == (other.code, other.holder, other.device) and is_as_large
