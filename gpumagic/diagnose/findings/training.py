"""nothing-trained: an optimizer steps without gradients."""

import ast
from collections.abc import Iterator

from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.findings.freezing import sets_flag
from gpumagic.diagnose.program import Statement
from gpumagic.record.report import Finding, Severity
from gpumagic.record.trace import OptimizerRun
from gpumagic.record.units import plural

_EARLIER_SWITCH = "what switches autograd off (`torch.set_grad_enabled(True)` undoes an earlier cell's switch)"


def nothing_trained(evidence: Evidence) -> Iterator[Finding]:
    runs = evidence.trace.optimizers
    others_train = any(run.idle_steps < run.steps for run in runs)
    paths = {optimizer.identity: optimizer.path for optimizer in evidence.census.optimizers}
    for run in (run for run in runs if run.idle_steps):
        name = f"`{paths[run.identity]}`" if run.identity in paths else f"The {run.kind} optimizer"
        always = run.idle_steps == run.steps
        cause, fix = _cause(evidence, run)
        extent = plural(run.steps, "step") if always else f"{run.idle_steps:,} of its {run.steps:,} steps"
        message = (
            f"{name} took {extent} with no gradients, so {'nothing was' if always else 'nothing was then'} trained by "
            f"it. {cause}"
        )
        severity: Severity = "problem" if always and not (others_train and run.idle_cause == "frozen") else "note"
        yield evidence.finding(
            "nothing-trained",
            severity,
            message.strip(),
            fix,
            site=run.idle_site,
            step=run.first_idle,
            holder=paths.get(run.identity),
        )


def _cause(evidence: Evidence, run: OptimizerRun) -> tuple[str, str]:
    activity, program = evidence.trace.activity, evidence.program
    if run.idle_cause == "frozen":
        return "None of its parameters requires grad.", "Run `%unfreeze` on what should learn, or drop the optimizer."
    check = (
        "Check that the loss is computed from its parameters, with autograd on, and that `backward()` comes before "
        "`step()`."
    )
    if not activity.traced or run.first_idle is None or run.first_idle > len(activity.optimizer_steps):
        return "", check
    end = activity.optimizer_steps[run.first_idle - 1]
    if run.idle_cause == "cleared":
        return (
            "They were cleared between backward and the step.",
            "Call `zero_grad()` before `backward()` or after `step()`.",
        )
    if run.idle_cause == "other-model":
        return (
            "Its parameters are not those of the model that ran.",
            "Create the optimizer again, after the model is final.",
        )
    calls = [call for call in activity.calls if call.start < end and call.weight]
    if calls and not any(call.with_grad for call in calls):
        off = next((each for each in program.statements if _switches_autograd_off(each)), None)
        forced = next((each for each in program.simple if sets_flag(each.node)), None)
        what = f"`{off.source.text}` on {off.place(off.node.lineno)}" if off else _EARLIER_SWITCH
        also = f", and `{forced.source.text}` on {forced.place()}" if forced else ""
        cause = "The model ran with autograd off, which saves memory only by ending the training."
        return cause, f"Remove {what}{also}. To save memory, use `%recompute` or a smaller batch."
    if not any(backward.start < end for backward in activity.backwards):
        return "No backward pass ran before the step.", "Call `backward()` on the loss before `step()`."
    cause = "Backward ran, but did not reach them: something cuts the graph between the model and the loss."
    return cause, "Look for `.detach()`, `.data`, `.item()`, `.numpy()` or `torch.tensor(...)` on the way to the loss."


def _switches_autograd_off(statement: Statement) -> bool:
    text = statement.source.text
    is_switch = any(word in text for word in ("no_grad", "inference_mode", "set_grad_enabled(False"))
    return is_switch and (isinstance(statement.node, ast.With) or statement.is_simple)
