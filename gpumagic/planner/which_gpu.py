"""Which of the known GPUs are enough, as the code is and with remedies that keep its results."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence

from gpumagic.display.gpu_table import Enough, OnGpu
from gpumagic.dryrun.gpu_models import GpuModel, known_gpus
from gpumagic.dryrun.job import SPARE, Course, Result, Trial
from gpumagic.fixes.patching import Patched
from gpumagic.fixes.wording import line_and_place
from gpumagic.planner import costs
from gpumagic.planner.search import Search
from gpumagic.planner.simulation import NO_GPU_USED, assumptions_of
from gpumagic.planner.trials import Trials

ANY_GPU = "1TiB"
_WORTH_A_TRY = 0.6
"""Other kernels may need as little as this share of a peak."""


def listed(trials: Trials) -> Enough:
    kinds: defaultdict[object, list[GpuModel]] = defaultdict(list)
    for gpu in known_gpus():
        kinds[gpu.kernels].append(gpu)
    found: dict[str, OnGpu] = {}
    plain = []
    asked = [_trial(trials, trials.versions.original, gpus) for gpus in kinds.values()]
    for at, trial in enumerate(asked):
        trials.simulator.look_ahead(asked[at:])
        plain.append(trials.simulator.explore(trial))
    if not any(result.peak and result.is_complete for result in plain):
        return Enough((), obstacle=_why_unknown(plain[0]))
    for gpus, result in zip(kinds.values(), plain, strict=True):
        found |= {gpu.name: OnGpu(gpu.name, gpu.capacity, _fits(result, gpu), result.peak) for gpu in gpus}
    if any(on_gpu.fits is False for on_gpu in found.values()):
        courses = [result.course for result in plain]
        found |= _with_remedies(trials, list(zip(kinds.values(), courses, strict=True)), dict(found))
    assumptions = tuple(dict.fromkeys(words for result in plain for words in assumptions_of(result)))
    notes = [*(_why_unknown(result) for result in plain if not result.trace or not result.is_complete)]
    notes += plain[0].notices
    return Enough(tuple(sorted(found.values(), key=lambda on_gpu: on_gpu.capacity)), assumptions, tuple(notes))


def _with_remedies(
    trials: Trials, kinds: Sequence[tuple[list[GpuModel], Course]], found: dict[str, OnGpu]
) -> dict[str, OnGpu]:
    """One search goes as far down as it can. Each GPU gets the first of its stages that is enough."""
    trials.tighten(min(gpu.room - SPARE * gpu.capacity for gpu in known_gpus()))
    search = Search(trials, trials.run(trials.versions.original, "looking for remedies"), keeps_results=True)
    search.run()
    lines: list[str] = []
    for step, outcome in search.stages:
        lines.append(line_and_place(step.change)[0])
        for gpus, course in kinds:
            waiting = [gpu for gpu in gpus if found[gpu.name].fits is False and not found[gpu.name].remedies]
            if not any(gpu.room >= _WORTH_A_TRY * outcome.peak for gpu in waiting):
                continue
            result = trials.simulator.run(dataclasses.replace(_trial(trials, outcome.version, waiting), course=course))
            for gpu in waiting:
                if _fits(result, gpu):
                    cost = costs.in_words(search.first, outcome)
                    found[gpu.name] = found[gpu.name]._replace(peak=result.peak, remedies=tuple(lines), cost=cost)
    return found


def _trial(trials: Trials, version: Patched, gpus: list[GpuModel]) -> Trial:
    """One for all GPUs with the same kernels."""
    largest = dataclasses.replace(gpus[0], capacity=max(gpu.capacity for gpu in known_gpus()))
    return dataclasses.replace(
        trials.trial(version, f"the kernels of {gpus[0].name}"),
        gpus=(largest,) * len(trials.setup.gpus),
        candidates=tuple(gpus),
        explain=False,
        is_numbered=False,
        most_operators=math.inf,
    )


def _fits(result: Result, gpu: GpuModel) -> bool | None:
    """A part of a run can show only that it does not."""
    answer = result.fits_in.get(gpu.name)
    return None if answer and not result.is_complete else answer


def _why_unknown(result: Result) -> str:
    if result.obstacle:
        return f"{result.obstacle}."
    if result.is_complete:
        return NO_GPU_USED
    return "The simulation did not reach the end. `--time-limit` gives it longer."
