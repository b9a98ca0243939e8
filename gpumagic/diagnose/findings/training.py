"""Training that does not do what the code seems to say: freeze-in-forward and nothing-trained."""

import ast
from collections.abc import Iterator

from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.program import Statement, names_in
from gpumagic.record.report import Finding, Severity
from gpumagic.record.trace import OptimizerRun, Site
from gpumagic.record.units import plural

_LISTS_WEIGHTS = ("parameters", "named_parameters")


def freeze_in_forward(evidence: Evidence) -> Iterator[Finding]:
    told = set()
    sites = sorted(
        (site for site in evidence.trace.activity.sites if site.in_replica and site.file), key=lambda s: s[2:4]
    )
    for site in sites:
        for statement in evidence.program.statements:
            is_here = (statement.source.file, statement.node.lineno) == (site.file, site.file_line)
            if is_here and site[1:3] not in told and (found := _flag_change(statement)):
                told.add(site[1:3])
                yield _misplaced(evidence, statement, site, *found)


def _flag_change(statement: Statement) -> tuple[str, ast.expr | None] | None:
    """The path below `self` whose flags a statement sets, and the value."""
    node = statement.node
    if isinstance(node, ast.For) and isinstance(node.iter, ast.Call) and isinstance(node.iter.func, ast.Attribute):
        changes = [
            change
            for inner in ast.walk(node)
            if (change := _sets_flag(inner)) and names_in(change[0]) & names_in(node.target)
        ]
        owner, value = (
            (node.iter.func.value, changes[0][1]) if changes and node.iter.func.attr in _LISTS_WEIGHTS else (None, None)
        )
    else:
        owner, value = _sets_flag(node) or (None, None)
    path = ast.unparse(owner) if owner else ""
    return (path[4:], value) if path == "self" or path.startswith(("self.", "self[")) else None


def _sets_flag(node: ast.AST) -> tuple[ast.expr, ast.expr | None] | None:
    node = node.value if isinstance(node, ast.Expr) else node
    if (
        isinstance(node, ast.Assign)
        and isinstance(node.targets[0], ast.Attribute)
        and node.targets[0].attr == "requires_grad"
    ):
        return node.targets[0].value, node.value
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "requires_grad_":
        return node.func.value, next(
            iter([*node.args, *(keyword.value for keyword in node.keywords)]), ast.Constant(True)
        )
    return None


def _misplaced(evidence: Evidence, statement: Statement, site: Site, below: str, value: ast.expr | None) -> Finding:
    path = evidence.trace.activity.modules[site.module].path + below
    thaws = isinstance(value, ast.Constant) and value.value is True
    if evidence.trace.refused_flag:
        effect = "A replica's weights are copies, not leaves, so PyTorch refuses."
    else:
        effect = (
            f"A replica lists no parameters, so this does nothing, and `{path}` "
            f"{'stays as it was' if thaws else 'keeps training'}."
        )
    place = statement.place(statement.node.lineno)
    message = f"{place[0].upper()}{place[1:]} sets `requires_grad` inside a `DataParallel` replica. {effect}"
    switch = "" if isinstance(value, ast.Constant) else " `--alternate N` switches it every N steps."
    fix = f"Remove {statement.place()}, and run `%{'unfreeze' if thaws else 'freeze'} {path}` first.{switch}"
    return evidence.finding("freeze-in-forward", "problem", message, fix, site=site, holder=path)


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
        forced = next((each for each in program.simple if _sets_flag(each.node)), None)
        what = f"`{off.source.text}` on {off.place(off.node.lineno)}" if off else "whatever switches autograd off"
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
