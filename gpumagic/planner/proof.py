"""Compare the results of a cell before and after a change. Only this decides what a change is called."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from gpumagic.dryrun.job import Course, Result, Results, Value
from gpumagic.fixes import equivalences
from gpumagic.fixes.patching import Patched
from gpumagic.planner.trials import Outcome, Trials
from gpumagic.record.census import root_of
from gpumagic.record.changes import Change, Cost, Proof
from gpumagic.record.units import listing, quoted


class Verdict(NamedTuple):
    proof: Proof | None
    """None where the two cannot be compared."""
    words: str = ""
    """What differs, as it follows "it", or why that is not known."""
    loses_work: bool = False
    freezes: bool = False
    without_graphs: tuple[str, ...] = ()

    @property
    def is_same(self) -> bool:
        return self.proof in ("same", "rounding")

    def applied_to(self, change: Change) -> Change:
        cost: Cost = "numbers"
        if self.is_same:
            cost = "none" if change.cost == "none" else "slower"
        caveats = [change.caveat, f"It {self.words}." if self.proof == "differs" else ""]
        if self.is_same and self.without_graphs:
            caveats.append(f"`backward()` can no longer run through {quoted(self.without_graphs)}.")
        caveat = " ".join(filter(None, caveats))
        return dataclasses.replace(
            change, cost="variables" if self.loses_work else cost, proof=self.proof, caveat=caveat
        )


class Prover:
    def __init__(self, trials: Trials) -> None:
        self._trials, self._defined = trials, trials.versions.defined

    def at_a_glance(self, before: Outcome, after: Outcome) -> Verdict:
        """From the two trials alone. An equivalence is taken at its word until `in_full` has switched it off."""
        is_equivalence = equivalences.switched_off(before.version, after.version) is not None
        return self._compare(before.version, after.version, before.result, after.result, is_equivalence)

    def in_full(self, before: Outcome, after: Outcome, courses: Iterable[Course]) -> Verdict:
        """On every course, to the end of every loop."""
        verdict = self.at_a_glance(before, after)
        plain = equivalences.switched_off(before.version, after.version)
        if not verdict.is_same:
            return verdict
        for course in courses:
            is_seen = course.sides == before.result.course.sides and before.result.is_complete
            old = before.result if is_seen else self._trials.compare(before.version, course, None)
            if old.trace is None:  # The user's own code raises there.
                continue
            versions = [] if is_seen else [(after.version, plain is not None)]
            if plain and plain.without(["pass"]) != before.version.without(["pass"]):
                versions.append((plain, False))
            for version, is_equivalence in versions:
                new = self._trials.compare(version, old.course, old)
                found = self._compare(before.version, version, old, new, is_equivalence)
                if not found.is_same:
                    return found
        return verdict

    def _compare(self, version: Patched, changed: Patched, old: Result, new: Result, is_equivalence: bool) -> Verdict:
        if old.results is None or new.is_timed_out:
            return Verdict(None, "the simulation reached its time limit")
        if new.results is None:
            return Verdict("differs", f"fails ({new.obstacle})", loses_work=True)
        paths = _differing(old.results, new.results, is_equivalence)
        if changed.arguments != version.arguments:  # The switch itself is no result, wherever the script keeps it.
            paths = [path for path in paths if not old.results.values[path].is_plain("bool")]
        if paths:  # What differs between two runs of the same cell, such as the date, is no result.
            twin = self._trials.compare(version, old.course, old).results or old.results
            unsteady = set(_differing(old.results, twin, False))
            if any(old.results.values[path].kind in ("weight", "tensor") for path in unsteady & set(paths)):
                return Verdict(None, "two runs of the cell itself give different results")
            # Of several timings in one dictionary, some agree by chance. A float from a tensor also counts as a read.
            timed = {path.rpartition("[")[0] for path in unsteady if path.endswith("']")}
            floats = (path for path in paths if old.results.values[path].is_plain("float"))
            unsteady |= {path for path in floats if path.rpartition("[")[0] in timed}
            paths = [path for path in paths if path not in unsteady]
        if lost := self._lost(old.results, new.results):
            return Verdict("differs", f"loses {quoted(lost)}", loses_work=True)
        steps = [result.trace.optimizer_steps if result.trace else None for result in (old, new)]
        if paths or steps[0] != steps[1]:
            freezes = any(old.results.values[path].kind == "flag" and old.results.values[path].number for path in paths)
            return Verdict("differs", _in_words(paths, old.results, new.results), freezes=freezes)
        without_graphs = tuple(sorted(old.results.with_graphs - new.results.with_graphs))
        return Verdict("rounding" if is_equivalence else "same", without_graphs=without_graphs)

    def _lost(self, old: Results, new: Results) -> list[str]:
        """Variables that are gone or were made again, and models whose weights were rounded for good."""
        names = {path for path in old.values if path.isidentifier() and old.values[path].kind != "read"}
        emptied = {name for name in names if name not in new.values or _became_none(old.values[name], new.values[name])}
        touched = {name for name in (*new.values, *new.freed) if name in self._defined and name not in old.values}
        touched = {name for name in touched - {"_"} if name in new.freed or new.values[name].form != "an object"}
        rounded = {
            root_of(path)
            for path, value in old.values.items()
            if value.kind == "weight" and root_of(path) in old.kept and new.values.get(path, value).form != value.form
        }
        return sorted(emptied | touched | rounded | (old.kept - new.kept))


def _became_none(old: Value, new: Value) -> bool:
    return new.form == "NoneType" != old.form


def _differing(old: Results, new: Results, only_forms: bool) -> list[str]:
    """With `only_forms`, numbers may differ where they are arithmetic's."""

    def differs(value: Value, other: Value | None) -> bool:
        if only_forms and value.kind == "read":
            return False
        if other is None or (value.form != other.form and value.kind != "read"):
            return True
        is_arithmetic = value.kind in ("weight", "tensor", "plain") or value.form == "float"
        return value.number != other.number and not (only_forms and is_arithmetic)

    return [path for path, value in old.values.items() if differs(value, new.values.get(path))]


def _in_words(paths: list[str], old: Results, new: Results) -> str:
    """Counts say most, since they are no guesses."""
    values = [(path, old.values[path], new.values.get(path)) for path in paths]
    counts = [
        f"makes `{path}` {other.text}, not {value.text}"
        for path, value, other in values
        if value.kind in ("setting", "flag") and other and value.form == other.form != "float" and value.text
    ]
    variables = dict.fromkeys(f"`{root_of(path)}`" for path, value, _ in values if value.kind != "read")
    reads = [value.form for _, value, _ in values if value.kind == "read"]
    changed = listing([*variables, *reads[:1]], 4) or "the number of steps"
    return ", and ".join([f"changes {changed}", *counts[:1]])
