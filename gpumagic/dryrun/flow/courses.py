"""Simulate every course that a cell could take where a value was guessed, and say what is still assumed after that."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gpumagic.dryrun.job import Course, Result, Trial
from gpumagic.record.units import listing

Run = Callable[[Trial], Result]
LookAhead = Callable[[Sequence[Trial]], None]
_MOST_COURSES = 12
_OTHER_GUESSES = (1009, 0)
"""A large number shows most. Code that uses it as an index fails, and gets the small one."""


def explore(run: Run, look_ahead: LookAhead, trial: Trial, first: Result | None = None) -> Result:
    """The result of the course that needs most. `first` is that of `trial`, if it has been run."""
    search = _Search(run, look_ahead, trial)
    search.follow(first or run(trial))
    return search.worst()


class _Search:
    def __init__(self, run: Run, look_ahead: LookAhead, trial: Trial) -> None:
        self._run, self._look_ahead, self._trial = run, look_ahead, trial
        self._results: list[Result] = []
        self._doubts: dict[str, None] = {}
        self._guessed: dict[str, str] = {}
        """The conditions that rest on guesses, with their words."""
        self._examined: set[str] = set()
        self._sizes: set[int] = set()

    def follow(self, first: Result) -> None:
        pending: list[Course] = []
        result = first
        while True:
            if result.trace and not result.is_timed_out and not result.has_run_out:
                self._try_other_guesses(result)
                result = self._patiently(result)
            pending += self._departures(result)
            self._results.append(result)
            if not pending or result.has_run_out or first.is_timed_out:
                return
            if len(self._results) >= _MOST_COURSES:
                self._doubts[f"no other mix of {listing(list(self._guessed.values()))} needs more"] = None
                return
            self._look_ahead([replace(self._trial, course=course) for course in pending])
            result = self._run(replace(self._trial, course=pending.pop(0)))

    def _departures(self, result: Result) -> list[Course]:
        """One for each side that was not taken. A course that changed nothing leads only to what is new on it."""
        self._guessed |= {name: met.words for name, met in result.conditions.items() if met.is_guess}
        alike = [earlier for earlier in self._results if (earlier.sizes, earlier.peak) == (result.sizes, result.peak)]
        old = {name for earlier in alike for name in earlier.conditions}
        sides, found = dict(result.course.sides), []
        for name, condition in result.conditions.items():
            if name in self._guessed and name not in sides and name not in old:
                untaken = [side for side in (True, False) if (not side) in condition.outcomes]
                found += [replace(result.course, sides=sides | {name: side}) for side in untaken]
        tried = [earlier.course.sides for earlier in self._results]
        return [course for course in found if course.sides not in tried]

    def _try_other_guesses(self, result: Result) -> None:
        """With the same branches and other numbers, whatever comes out otherwise rests on a guess."""
        is_new = not (result.conditions.keys() <= self._examined and result.sizes <= self._sizes)
        if not result.guesses or not is_new:
            return
        self._examined |= result.conditions.keys()
        self._sizes |= result.sizes
        outcomes = {name: bytes(met.outcomes) for name, met in result.conditions.items()}
        courses = (replace(result.course, guess=guess, outcomes=outcomes) for guess in _OTHER_GUESSES)
        others = (
            self._run(replace(self._trial, course=course, explain=False, is_numbered=False)) for course in courses
        )
        other = next((outcome for outcome in others if outcome.trace), None)
        if other is None or other.has_run_out or other.sizes != result.sizes or other.peak > 1.01 * result.peak:
            self._doubts[f"the values that were guessed on {listing(list(result.guesses))} set no size"] = None
        if other:
            for name, condition in other.conditions.items():
                ours = result.conditions.get(name)
                if ours and any(map(str.__ne__, ours.operands, condition.operands)):
                    self._guessed[name] = ours.words

    def _patiently(self, result: Result) -> Result:
        if result.course.is_patient or not result.unforeseen.keys() - self._guessed.keys():
            return result
        course = replace(result.course, is_patient=True, guessed=frozenset(self._guessed))
        longer = self._run(replace(self._trial, course=course))
        if not longer.trace or not longer.is_complete:
            return result
        if not longer.has_run_out:
            self._try_other_guesses(longer)
        return longer

    def worst(self) -> Result:
        """A side that raises the user's own error ends there on a GPU too, as does one that only leaves work out."""
        finished = [result for result in self._results if result.trace]
        if not finished:
            return self._results[0]
        worst = max(finished, key=lambda result: (result.has_run_out, not result.is_complete, result.peak))
        doubts = [doubt for result in finished for doubt in result.assumptions] + list(self._doubts)
        doubts += [
            words for result in finished for name, words in result.unforeseen.items() if name not in self._guessed
        ]
        for result in self._results:
            name, side = next(reversed(result.course.sides.items()), ("", False))
            if result.trace is None and side and not result.was_raised:
                doubts.append(f"{self._guessed[name]} is never true. {result.obstacle}".rstrip("."))
        notices = worst.notices
        if len(self._results) > 1:
            taken = [f"{self._guessed[name]} {str(side).lower()}" for name, side in worst.course.sides.items()]
            which = f" The figures are with {listing(taken)}." if taken else ""
            notices += (f"Simulated both sides of {listing(list(self._guessed.values()))}.{which}",)
        courses = tuple(result.course for result in self._results)
        return replace(worst, notices=notices, assumptions=tuple(dict.fromkeys(doubts)), courses=courses)
