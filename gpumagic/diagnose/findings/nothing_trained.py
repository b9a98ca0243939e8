"""nothing-trained: an optimizer steps without gradients."""

from collections.abc import Iterator
from typing import NamedTuple

from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.record.report import Severity
from gpumagic.record.trace import OptimizerRun
from gpumagic.record.units import plural

_REASONS = {
    "frozen": "None of its parameters requires grad.",
    "cleared": "They were cleared between backward and the step.",
    "other-model": "Its parameters are not those of the model that ran.",
    "autograd-off": "The model ran with autograd off, which saves memory only by ending the training.",
    "no-backward": "No backward pass ran before the step.",
    "cut": "Backward ran, but did not reach them: something cuts the graph between the model and the loss.",
    "unknown": "",
}


class IdleOptimizer(NamedTuple):
    reason: str


def nothing_trained(evidence: Evidence) -> Iterator[Cause]:
    runs = evidence.trace.optimizers
    others_train = any(run.idle_steps < run.steps for run in runs)
    paths = {optimizer.identity: optimizer.path for optimizer in evidence.census.optimizers}
    for run in runs:
        if not run.idle_steps:
            continue
        name = f"`{paths[run.identity]}`" if run.identity in paths else f"The {run.kind} optimizer"
        always = run.idle_steps == run.steps
        reason = _reason(evidence, run)
        extent = plural(run.steps, "step") if always else f"{run.idle_steps:,} of its {run.steps:,} steps"
        message = (
            f"{name} took {extent} with no gradients, so {'nothing was' if always else 'nothing was then'} trained by "
            f"it. {_REASONS[reason]}"
        )
        severity: Severity = "problem" if always and not (others_train and run.idle_cause == "frozen") else "note"
        finding = evidence.finding(
            "nothing-trained",
            severity,
            message.strip(),
            site=run.idle_site,
            step=run.first_idle,
            holder=paths.get(run.identity),
        )
        yield Cause("nothing-trained", finding, run.idle_site, details=IdleOptimizer(reason))


def _reason(evidence: Evidence, run: OptimizerRun) -> str:
    activity = evidence.activity
    if run.idle_cause == "frozen":
        return "frozen"
    is_seen = activity.traced and run.first_idle is not None and run.first_idle <= len(activity.optimizer_steps)
    end = activity.optimizer_steps[(run.first_idle or 0) - 1] if is_seen else 0
    if not is_seen or any(pause.start < end for pause in activity.pauses):
        return "unknown"
    if run.idle_cause != "unknown":
        return run.idle_cause
    calls = [call for call in activity.calls if call.start < end and call.weight]
    if calls and not any(call.with_grad for call in calls):
        return "autograd-off"
    return "cut" if any(backward.start < end for backward in activity.backwards) else "no-backward"
