"""Simulate versions of one cell, and say what could be changed in each."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from gpumagic.diagnose.assemble import diagnose
from gpumagic.dryrun.client import Simulator
from gpumagic.dryrun.job import OPERATORS_AT_FIRST, SPARE, Course, Result, SimulationSetup, Trial
from gpumagic.fixes import remedies, script_options
from gpumagic.fixes.advise import advise
from gpumagic.fixes.memory_peak import MemoryPeak, peak_of
from gpumagic.fixes.patching import Patched
from gpumagic.planner.versions import OfFunction, versions_of
from gpumagic.record.changes import COSTS, Change
from gpumagic.record.gaps import Gaps
from gpumagic.record.report import Finding
from gpumagic.record.trace import Trace
from gpumagic.workspace import Workspace

_EXPLAINED = 0.9
"""The share of a peak that must be seen in detail."""
_STRANDED = 0.05
"""How much more of a peak must go where the allocator finds no room for it."""


@dataclass(frozen=True)
class Outcome:
    """One version, on GPUs without a limit, so that all of it was seen."""

    version: Patched
    result: Result
    peak: int = 0
    excess: int = 0
    """By how much the fullest GPU is over its goal."""
    findings: tuple[Finding, ...] = ()
    remedies: tuple[Change, ...] = ()
    at_peak: MemoryPeak | None = field(default=None, repr=False, compare=False)
    """Of the GPU that is over its goal, if one is."""
    goal: dict[str, int] | None = None
    is_explored: bool = False
    """Whether it is the whole run, on the course that needs most."""


class Trials:
    def __init__(
        self,
        workspace: Workspace,
        setup: SimulationSetup,
        simulator: Simulator,
        seconds: float,
        tell: Callable[[str], None],
    ) -> None:
        self.workspace, self.setup, self.simulator = workspace, setup, simulator
        self.seconds, self.tell = seconds, tell
        self.versions = versions_of(workspace, setup)
        self.rooms = {f"cuda:{index}": gpu.room - int(gpu.capacity * SPARE) for index, gpu in enumerate(setup.gpus)}
        self._whole = {f"cuda:{index}": gpu.room for index, gpu in enumerate(setup.gpus)}
        self.goal = dict(self.rooms)
        self.values: dict[str, int | None] = {}
        self.are_long = False
        """Whether loops run to their ends. At first they do not, since most failures come early."""
        self.are_explained = True
        """Whether a trial also shows what could be changed next."""
        self._steps_in_detail: float = 3

    def afresh(self) -> "Trials":
        return Trials(self.workspace, self.setup, self.simulator, self.seconds, self.tell)

    def with_limit(self, version: Patched) -> Trial:
        trial = self.trial(version, "")
        return dataclasses.replace(trial, most_operators=math.inf, is_unlimited=False, is_numbered=False)

    def tighten(self, limit: float) -> None:
        self.goal = {name: min(room, int(limit)) for name, room in self.goal.items()}

    def run(self, version: Patched, doing: str, like: Outcome | None = None, in_step: bool = True) -> Outcome:
        """On the course of `like`. `in_step`, it also skips the same rounds, so that the two can be compared."""
        trial = self.trial_like(like, in_step, version, doing) if like else self.trial(version, doing)
        outcome = self.judged(Outcome(version, self.simulator.run(trial)))
        return self.run(version, doing, like, in_step) if self._looks_closer(outcome) else outcome

    def trial_like(self, like: Outcome, in_step: bool, version: Patched, doing: str) -> Trial:
        script = like.result.script if in_step else None
        return dataclasses.replace(self.trial(version, doing), course=like.result.course, script=script)

    def _looks_closer(self, outcome: Outcome) -> bool:
        """From now on, if the peak came after the steps that were followed line by line."""
        is_unexplained = outcome.at_peak is not None and outcome.at_peak.demand < _EXPLAINED * outcome.peak
        if not is_unexplained or self._steps_in_detail == math.inf:
            return False
        self._steps_in_detail = math.inf
        return True

    def explore(self, outcome: Outcome) -> Outcome:
        self.are_long = True
        # A run in step with another skipped that one's rounds, so runs with other guesses cannot be held against it.
        is_usual = outcome.result.is_complete and outcome.result.course == Course() and not outcome.result.guesses
        explored = self._explored(outcome.version, outcome.result if is_usual else None)
        return self._explored(outcome.version, None) if self._looks_closer(explored) else explored

    def _explored(self, version: Patched, first: Result | None) -> Outcome:
        result = self.simulator.explore(self.trial(version, "the whole run"), first)
        return self.judged(Outcome(version, result, is_explored=True))

    def compare(self, version: Patched, course: Course, like: Result | None) -> Result:
        return self.simulator.run(self.comparison(version, course, like))

    def comparison(self, version: Patched, course: Course, like: Result | None) -> Trial:
        """Only for its results. It follows every loop to its end, unless `like` did not."""
        script = like.script if like else None
        trial = dataclasses.replace(self.trial(version, "comparing the results"), course=course, script=script)
        return dataclasses.replace(trial, explain=False, most_operators=math.inf, ignores_growth=True)

    def judged(self, outcome: Outcome) -> Outcome:
        """Against the present goal."""
        if outcome.result.trace is None or outcome.goal is self.goal:
            return outcome
        trace, gaps = outcome.result.trace, Gaps()
        peaks = {name: figures.peak or 0 for name, figures in trace.devices.items()}
        goal = {name: self._allowed(name, trace) for name in peaks}
        if not outcome.result.finds_room:
            goal = {name: min(goal[name], peak) - int(_STRANDED * peak) for name, peak in peaks.items()}
        cell = dataclasses.replace(trace.cell, is_script=True) if isinstance(self.versions, OfFunction) else trace.cell
        trace = dataclasses.replace(trace, goal=goal, cell=cell, is_fragmented=not outcome.result.finds_room)
        diagnosis = diagnose(trace, outcome.result.census, gaps)
        findings, at_peak = advise(diagnosis, gaps).findings, None
        changes = [change for finding in findings if finding.bytes for change in finding.changes]
        with gaps.guard("the remedies"):
            if at_peak := diagnosis.evidence and peak_of(diagnosis.evidence):
                changes += [*remedies.changes(at_peak), *script_options.changes(at_peak, outcome.result.options)]
        return dataclasses.replace(
            outcome,
            peak=max(peaks.values(), default=0),
            excess=max((peak - goal[name] for name, peak in peaks.items()), default=0),
            findings=findings,
            remedies=tuple(sorted(dict.fromkeys(changes), key=lambda change: COSTS.index(change.cost))),
            at_peak=at_peak or None,
            goal=self.goal,
        )

    def _allowed(self, name: str, trace: Trace) -> int:
        """What is on the GPU before the cell starts has found its room, and needs no margin."""
        start = trace.devices[name].start or 0
        is_in_place = self.goal[name] == self.rooms[name] and start <= self._whole[name]
        return max(self.goal[name], start if is_in_place else 0)

    def trial(self, version: Patched, doing: str) -> Trial:
        self.tell(doing)
        most = math.inf if self.are_long else OPERATORS_AT_FIRST
        base = Trial(
            self.seconds,
            self._steps_in_detail,
            values=self.values,
            most_operators=most,
            spare=SPARE,
            explain=self.are_explained,
            is_unlimited=True,
            is_numbered=True,
        )
        return self.versions.trial(version, base)
