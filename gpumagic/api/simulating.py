"""Predict a report, or the largest batch, on simulated GPUs."""

from collections.abc import Callable
from typing import Literal

from gpumagic.api.failures import keeps_nothing_on_failure
from gpumagic.api.report import Report
from gpumagic.capture.budget import DEFAULT_STEPS, Budget
from gpumagic.display.batch_table import Fit
from gpumagic.dryrun.job import SimulationSetup, Trial
from gpumagic.planner.fitting import Question, answers
from gpumagic.planner.setup import setup_for_function
from gpumagic.planner.simulation import DEFAULT_SECONDS, checked_seconds, predicted, record_of
from gpumagic.workspace import Workspace


@keeps_nothing_on_failure
def simulate(
    function: Callable[[], object],
    *,
    on: str,
    context: int | str | None = None,
    time_limit: float = DEFAULT_SECONDS,
    detail: int | Literal["all"] = DEFAULT_STEPS,
) -> Report:
    """Predict what `function()` would need on the GPUs `on`, such as "T4" or "2x11GiB".

    The function runs in a child process, on tensors without contents. What it writes goes to a scratch folder.
    A predicted out-of-memory error is a finding, and does not raise. `context` is what CUDA itself takes on each GPU.
    """
    trial = Trial(checked_seconds(time_limit), Budget.of(detail).steps)
    report = predict(setup_for_function(function, "", on, context), trial, quiet=True)
    report._is_of_function = True
    return report


@keeps_nothing_on_failure
def largest_batch(
    function: Callable[[int], object],
    *,
    on: str | None = None,
    start: int = 8,
    context: int | str | None = None,
    time_limit: float = DEFAULT_SECONDS,
) -> Fit:
    """The largest `n` for which `function(n)` fits, as `.largest`, and what each remedy would save at `start`.

    `on` names GPUs as for `simulate`, and defaults to this machine's. `time_limit` is for each trial.
    """
    if type(start) is not int or start < 1:
        raise ValueError(f"start should be a whole number of 1 or more, not {start!r}.")
    setup = setup_for_function(function, "batch", on, context)
    *_, fit = answers(Workspace.of_caller(), setup, Question("batch", start), checked_seconds(time_limit), quiet=True)
    return fit


def predict(setup: SimulationSetup, trial: Trial, quiet: bool) -> Report:
    result = predicted(setup, trial, quiet)
    report = Report._of(record_of(setup, result), result.trace)
    report._cells = setup.cells
    return report
