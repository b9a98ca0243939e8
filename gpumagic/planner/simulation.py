"""Run a simulation, and turn its result into a record."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpumagic.control.freeze import schedules
from gpumagic.diagnose.assemble import diagnose
from gpumagic.dryrun.client import Simulator
from gpumagic.dryrun.job import OPERATORS_AT_FIRST, Result, SimulationSetup, Trial
from gpumagic.fixes.advise import advise
from gpumagic.internals.progress_bar import progress_bar
from gpumagic.planner import replay
from gpumagic.record.gaps import Gaps
from gpumagic.record.report import FORMAT, Record
from gpumagic.record.units import listing, plural, size

DEFAULT_SECONDS = 60
NO_GPU_USED = "The cell put nothing on a GPU. Move the model and its inputs there, as with `.cuda()`."


def checked_seconds(seconds: float) -> float:
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise ValueError(f"The time limit should be a number of seconds above 0, not {seconds!r}.")
    return seconds


@contextmanager
def simulator(setup: SimulationSetup, quiet: bool) -> Iterator[tuple[Simulator, Callable[[str], None]]]:
    """With a function that says what is being tried."""
    label = f"Simulating on {gpus_in_words(setup)}"
    progress = progress_bar(desc=label, bar_format="{desc}{postfix} · {elapsed}", delay=1, disable=quiet)
    with progress as bar, Simulator(setup, bar.update) as running:
        yield running, lambda doing: bar.set_postfix_str(doing, refresh=False)


def gpus_in_words(setup: SimulationSetup) -> str:
    if setup.ranks:
        return f"each {setup.gpus[0].name} of {plural(setup.ranks, 'rank')}"
    counts = Counter(gpu.name for gpu in setup.gpus)
    return listing([name if times == 1 else f"{times} x {name}" for name, times in counts.items()], 16)


def predicted(setup: SimulationSetup, trial: Trial, quiet: bool) -> Result:
    """After an out-of-memory error, a run without a limit shows how much the code needs."""
    with simulator(setup, quiet) as (running, _):
        result = running.explore(trial)
        if not (result.trace and (shortage := result.trace.shortage)):
            return result
        unlimited = dataclasses.replace(trial, is_unlimited=True, explain=False, most_operators=OPERATORS_AT_FIRST)
        whole = running.run(dataclasses.replace(unlimited, course=result.course)).trace
    needed = whole.devices[shortage.device].peak if whole and shortage.device in whole.devices else None
    return dataclasses.replace(result, trace=dataclasses.replace(result.trace, needed=needed))


def record_of(setup: SimulationSetup, result: Result) -> Record:
    basis = (
        f"Simulated on {gpus_in_words(setup)}, allowing "
        f"{listing(list(dict.fromkeys(size(gpu.context) for gpu in setup.gpus)))} a GPU for the CUDA context."
    )
    notices = (
        basis,
        *replay.in_words([cell.text for cell in setup.cells]),
        *result.notices,
    )
    if result.trace is None:
        text = setup.cells[-1].text
        return Record(
            format=FORMAT,
            simulated=True,
            steps=None,
            devices={},
            holders=(),
            findings=(),
            cell=text,
            gaps=(f"{result.obstacle}.",),
            notices=result.notices,
            is_complete=False,
            faults=result.faults,
        )
    gaps = Gaps()
    gaps.add(*result.gaps)
    gaps.faults += result.faults
    record = advise(diagnose(result.trace, result.census, gaps), gaps)
    if not record.devices and result.is_complete:
        notices += (NO_GPU_USED,)
    holders = tuple(holder for holder in record.holders if holder.bytes)
    findings = tuple(
        finding for finding in record.findings if finding.device != "cpu" or finding.code == "graph-retained"
    )
    record = dataclasses.replace(record, simulated=True, holders=holders, findings=findings, notices=notices)
    return dataclasses.replace(record, is_complete=result.is_complete, assumptions=assumptions_of(result))


def assumptions_of(result: Result) -> tuple[str, ...]:
    if result.has_run_out:
        return ()
    return (*result.assumptions, *(["the running `%freeze` schedule thaws nothing"] if schedules.running else []))
