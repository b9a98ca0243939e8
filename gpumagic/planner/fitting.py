"""Will it fit: the largest value of a variable, what each remedy would allow, and which GPU is enough."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from gpumagic.display.batch_table import Fit, Option
from gpumagic.dryrun.gpu import forecast
from gpumagic.dryrun.job import SPARE, Course, Result, SimulationSetup, Trial
from gpumagic.dryrun.largest import Largest, Load, Refused
from gpumagic.planner import which_gpu
from gpumagic.planner.remedy_rows import RemedyRow, rows
from gpumagic.planner.simulation import assumptions_of, gpus_in_words, record_of, simulator
from gpumagic.planner.trials import Trials
from gpumagic.workspace import Workspace

_LEAST_SAVING = 0.02
_PRECISION, _REMEDY_PRECISION = 1.03, 1.08
_USUAL_STARTS = (8, 64, 256, 224)
"""For a script, which has no value of its own. The first that it accepts is taken."""


@dataclass(frozen=True)
class Question:
    variable: str | None
    start: int | None = None
    """By default, the value that the variable has in the cell."""
    step: int = 1
    label: str | None = None
    """What to call the variable, where that is not its name."""
    has_gpus: bool = True
    """Whether the setup's GPUs are ones that the user named or has."""
    with_remedies: bool = True


class _Obstacle(Exception):
    pass


class _Values:
    """Trials of one version of the code, with other values of the variable."""

    def __init__(self, trials: Trials, question: Question, base: Trial, course: Course | None = None) -> None:
        self._trials, self._question, self._base = trials, question, base
        self.course = course
        """The one that needs most. Until a value has fitted, each trial explores them all."""
        self.assumptions: tuple[str, ...] = ()
        self.results: dict[int, Result] = {}
        self.others: dict[int, Result] = {}
        """Of trials without a limit. They serve only the forecast."""
        self.search = Largest(self.load, question.step, self._forecast)

    def begin(self) -> int:
        """Returns the value to start from."""
        variable, start = self._question.variable, self._question.start
        if self._question.label and start is None:
            return self._first_accepted()
        result = self._run(start)
        value = result.values[variable] if variable else 1
        if type(value) is not int or value < 1:
            raise ValueError(f"`{variable}` should be a whole number of 1 or more, set in the cell or before it.")
        self.results[value] = result
        return value

    def _first_accepted(self) -> int:
        step, refusals = self._question.step, []
        for value in dict.fromkeys(-(-start // step) * step for start in _USUAL_STARTS):
            try:
                self.at(value)
                return value
            except Refused as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def at(self, value: int) -> Result:
        if value not in self.results:
            self.results[value] = self._run(value)
        return self.results[value]

    def peak(self, value: int) -> int | None:
        return None if self.at(value).has_run_out else self.at(value).peak

    def load(self, value: int) -> float | None:
        result = self.at(value)
        if result.trace is None or result.has_run_out:
            return None
        rooms = self._trials.rooms
        return max(((figures.peak or 0) / rooms[name] for name, figures in result.trace.devices.items()), default=0)

    def _forecast(self) -> Load | None:
        """From the two largest values that ran to the end."""
        known = {value: result.histories for value, result in (self.others | self.results).items() if result.histories}
        if len(known) < 2:
            return None
        low, high = sorted(known)[-2:]
        gpus = list(zip(known[low], known[high], self._trials.rooms.values(), strict=True))

        def load_at(value: int) -> float | None:
            loads = []
            for one, other, room in gpus:
                if (peak := forecast.peak_at(one, other, (value - low) / (high - low), room)) is None:
                    return None
                loads.append(peak / room)
            return max(loads)

        return load_at if all(forecast.are_alike(one, other) for one, other, _ in gpus) else None

    def trial(self, value: int | None) -> Trial:
        variable = self._question.variable
        trial = dataclasses.replace(self._base, values={variable: value} if variable else {})
        return dataclasses.replace(trial, explain=False, course=self.course or trial.course)

    def _run(self, value: int | None) -> Result:
        """With None, the variable has the value that the cell gives it."""
        variable = self._question.variable
        given = f"{self._question.label or variable} = {value:,}" if variable and value else ""
        self._trials.tell(given)
        if self.course:
            result = self._trials.simulator.run(self.trial(value))
        else:
            result = self._trials.simulator.explore(self.trial(value))
            if result.trace and not result.has_run_out:
                self.course, self.assumptions = result.course, assumptions_of(result)
        if result.trace and (result.is_complete or result.has_run_out):
            return result
        reason = result.obstacle or "The simulation reached its time limit, which `--time-limit` raises"
        words = f"{reason.rstrip('.')}, with {given}." if given else f"{reason}."
        raise Refused(words) if result.faults and result.trace is None else _Obstacle(words)


def gpus_to_start_from(on: str | None, variable: str | None) -> tuple[str | None, bool]:
    """And whether they are the user's. The list of GPUs needs none."""
    if on is None and variable is None and not torch.cuda.is_available():
        return which_gpu.ANY_GPU, False
    return on, True


def answers(
    workspace: Workspace, setup: SimulationSetup, question: Question, seconds: float, quiet: bool
) -> Iterator[Fit]:
    """Ever more complete ones. The first has the largest value, or says whether the code fits as it is."""
    with simulator(setup, quiet) as (running, tell):
        trials = Trials(workspace, setup, running, seconds, tell)
        fit = Fit(None, 0, None, "", (), (), is_complete=True)
        if question.has_gpus:
            for fit in _on_these_gpus(trials, question):
                yield fit
        if question.variable is None and fit.is_complete:
            yield dataclasses.replace(fit, enough=which_gpu.listed(trials.afresh()))


def _on_these_gpus(trials: Trials, question: Question) -> Iterator[Fit]:
    plain = _Values(trials, question, Trial(trials.seconds, spare=SPARE))
    name, gpus = question.label or question.variable, gpus_in_words(trials.setup)
    try:
        start = plain.begin()
        largest = plain.search.find(start, _PRECISION) if name else None
    except (_Obstacle, Refused) as obstacle:
        fitted = max((value for value in plain.results if plain.peak(value) is not None), default=None)
        known = [f"`{name} = {fitted}` does fit."] if fitted else []
        yield Fit(name, question.start or 0, None, gpus, (), (str(obstacle), *known), is_complete=False)
        return
    last = plain.results[largest or max(plain.results)]
    as_it_is = Option("as it is", "", plain.peak(start), largest)
    notices = (*_about_refusals(plain.search), *record_of(trials.setup, last).notices)
    uses_gpu = bool(last.trace and last.trace.devices)
    all_rows = last.rows if largest is None else None
    fit = Fit(name, start, largest, gpus, (as_it_is,), notices, uses_gpu, all_rows, plain.assumptions)
    fit = dataclasses.replace(fit, peak=None if last.has_run_out else last.peak)
    yield fit
    if not uses_gpu or not question.with_remedies:
        return
    value = max(start, largest or 0)
    trials.values = {question.variable: value} if question.variable else {}
    wanted = (row for row in rows(trials) if not (row.sets_the_batch and as_it_is.peak is not None and name))
    remedies = []
    for row in wanted:
        values = _Values(trials, question, row.trial, plain.course)
        values.search.step, values.others = plain.search.multiple, {value: row.result}
        remedies.append(_Remedy(values, row, start, as_it_is))
    for _ in _in_turns(trials, remedies):
        options = [remedy.option for remedy in remedies if remedy.option]
        yield dataclasses.replace(fit, options=(as_it_is, *options))


def _in_turns(trials: Trials, remedies: list["_Remedy"]) -> Iterator[None]:
    """Their searches go on together, so that each has a core. It yields whenever one has found its option."""
    waiting = [(remedy, next(remedy.tries)) for remedy in remedies]
    while waiting:
        trials.simulator.look_ahead([remedy.values.trial(value) for remedy, value in waiting])
        remedy, _ = waiting.pop(0)
        if (value := next(remedy.tries, None)) is not None:
            waiting.append((remedy, value))
        elif remedy.option:
            yield


def _about_refusals(search: Largest) -> list[str]:
    if not search.refusals:
        return []
    first = search.refusals[min(search.refusals)]
    if search.multiple > search.step:
        return [f"Only multiples of {search.multiple:,} were tried, since the code refuses other values. {first}"]
    return [f"The code refuses some values. {first}"]


class _Remedy:
    """The search for what one remedy allows. Its `option` stays None if it buys nothing."""

    def __init__(self, values: _Values, row: RemedyRow, start: int, plain: Option) -> None:
        self.values, self._row, self._start, self._plain = values, row, start, plain
        self.option: Option | None = None
        self.tries = self._tries()

    def _tries(self) -> Iterator[int]:
        """Each value, just before it is simulated."""
        try:
            yield from self._search()
        except (_Obstacle, Refused) as obstacle:
            self.option = dataclasses.replace(self._row.option, obstacle=str(obstacle))

    def _search(self) -> Iterator[int]:
        values, row, plain = self.values, self._row, self._plain
        yield self._start
        option = dataclasses.replace(row.option, peak=(peak := values.peak(self._start)))
        is_lower = peak is not None and (plain.peak is None or peak < (1 - _LEAST_SAVING) * plain.peak)
        if plain.largest is None or row.sets_the_batch:
            self.option = option if is_lower or (plain.peak is peak is None and not row.sets_the_batch) else None
            return
        if not is_lower:
            step = values.search.step
            yield (more := (int(plain.largest * _REMEDY_PRECISION) // step + 1) * step)
            if values.peak(more) is None:
                return
            values.search.loads[more] = values.load(more)
        yield from values.search.tries(self._start, _REMEDY_PRECISION)
        self.option = dataclasses.replace(option, largest=values.search.found)
