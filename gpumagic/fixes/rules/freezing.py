"""Freeze what was meant to be frozen, and train what was meant to learn."""

import ast

from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.findings.freeze_in_forward import InReplica
from gpumagic.diagnose.findings.nothing_trained import IdleOptimizer
from gpumagic.diagnose.findings.unused_gradients import Unused
from gpumagic.diagnose.program import Statement, calls_in, sets_flag
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.edits import Editor
from gpumagic.record.changes import Change, Edit
from gpumagic.record.names import stored_names

_WHY_IDLE = {
    "frozen": "Unfreeze what should learn, or drop the optimizer.",
    "cleared": "Call `zero_grad()` before `backward()` or after `step()`.",
    "other-model": "Create the optimizer again, after the model is final.",
    "autograd-off": (
        "Remove what switches autograd off. `torch.set_grad_enabled(True)` undoes an earlier cell's switch."
    ),
    "no-backward": "Call `backward()` on the loss before `step()`.",
    "cut": "Look for `.detach()`, `.data`, `.item()`, `.numpy()` or `torch.tensor(...)` on the way to the loss.",
    "unknown": (
        "Check that the loss is computed from its parameters, with autograd on, "
        "and that `backward()` comes before `step()`."
    ),
}
_ABOUT_STATISTICS = (
    "That holds them still, where `eval()` lasts only until the next `train()`. "
    "If they should follow your data, change nothing."
)
_SWITCHES = ("no_grad", "inference_mode", "set_grad_enabled")


def not_frozen(evidence: Evidence, cause: Cause) -> Advice:
    what, words = "weights", "Or call `.requires_grad_(False)` on it."
    if cause.kind == "stale-gradient":
        words = "Or set each weight's `.grad = None`."
    elif cause.kind == "moving-statistics":
        what, words = "statistics", _ABOUT_STATISTICS
    reason = f"The {what} of `{cause.finding.holder}` changed, though it was frozen by hand."
    return Advice(change("freeze", "numbers", reason, Editor(evidence).command("%freeze", list(cause.paths))), words)


def undone(evidence: Evidence, cause: Cause) -> Advice:
    statement = evidence.program.at_site(cause.site)
    edit = Editor(evidence).remove(statement) if statement else None
    changes = change("keep-frozen", "numbers", f"That line undid the freeze of `{cause.paths[0]}`.", edit)
    return Advice(changes, f"{'Or freeze' if changes else 'Freeze'} after that line has run.")


def decayed_mask(evidence: Evidence, cause: Cause) -> Advice:
    paths = {optimizer.path for optimizer in evidence.census.optimizers}
    changes: list[Change] = []
    for statement in evidence.program.simple:
        call = getattr(statement.node, "value", None)
        if isinstance(call, ast.Call) and paths & set(stored_names(statement.node)) and len(paths) == 1:
            edit = Editor(evidence).replace(statement, statement.with_keyword(call, "weight_decay", "0"))
            changes += change("no-decay", "numbers", "Weight decay moved weights whose gradient was zero.", edit)
    if changes:
        words = "If other weights need the decay, give this one a parameter group of its own, with `weight_decay=0`."
    else:
        words = "Put that weight in a parameter group with `weight_decay=0`, or restore those rows after each step."
    return Advice(changes[:1], words)


def unused_gradients(evidence: Evidence, cause: Cause) -> Advice:
    editor, paths = Editor(evidence), list(cause.paths)
    is_meant, optimizer = cause.details_as(Unused)
    add = editor.written("%unfreeze", *paths, optimizer=optimizer or "NAME")
    if is_meant:
        edit = _after_thawing(evidence, editor, paths, optimizer) if optimizer else None
        changes = change("add-to-optimizer", "numbers", f"No optimizer had `{paths[0]}`.", edit)
        return Advice(changes, "If they should not learn, freeze them." if changes else f"To train them, run {add}.")
    edit = editor.command("%freeze", paths, live_stats=True)
    changes = change(
        "freeze", "numbers", f"No optimizer used the gradients of `{paths[0]}`.", edit, saves=cause.finding.bytes
    )
    return Advice(
        changes,
        f"If they should learn, run {add} instead." if changes else f"Freeze them. If they should learn, run {add}.",
    )


def _after_thawing(evidence: Evidence, editor: Editor, paths: list[str], optimizer: str) -> Edit | None:
    """Not earlier, since the command also unfreezes."""
    thaws = [
        statement
        for statement in evidence.program.simple
        if (found := sets_flag(statement.node)) and getattr(found[1], "value", True)
    ]
    if not thaws:
        return editor.command("%unfreeze", paths, optimizer=optimizer)
    loops = [loop for loop in thaws[-1].loops if not calls_in(loop, "backward", "manual_backward")]
    inner = evidence.program.of(loops[-1]) if loops and isinstance(thaws[-1].parents[-1], ast.For) else thaws[-1]
    return editor.insert(inner, f"gpumagic.unfreeze({', '.join(map(repr, paths))}, optimizer={optimizer})")


def in_forward(evidence: Evidence, cause: Cause) -> Advice:
    statement, thaws, is_fixed, model = cause.details_as(InReplica)
    editor = Editor(evidence)
    magic = "%unfreeze" if thaws else "%freeze"
    switch = "" if is_fixed else "`--alternate N` switches it every N steps."
    edits = (editor.remove(statement), editor.command(magic, list(cause.paths)))
    changes = change("freeze", "numbers", "`requires_grad` was set inside a replica, where it does nothing.", *edits)
    otherwise = f"Remove {statement.place()}, and run `{magic}` on those parts of `{model}` first. "
    return Advice(changes, switch if changes else (otherwise + switch).strip())


def nothing_trained(evidence: Evidence, cause: Cause) -> Advice:
    reason, editor = cause.details_as(IdleOptimizer).reason, Editor(evidence)
    off = next(filter(_switches_autograd_off, evidence.program.statements), None) if reason == "autograd-off" else None
    if off is None:
        return Advice(words=_WHY_IDLE[reason])
    forced = [
        statement
        for statement in evidence.program.simple
        if sets_flag(statement.node) and statement.node.lineno > off.last_line
    ][:1]
    edits = (editor.remove(statement) for statement in (off, *forced))
    changes = change("autograd-on", "numbers", "Autograd was off, so nothing was trained.", *edits)
    return Advice(
        changes,
        f"To save memory, use {editor.written('%recompute', 'PATH')} instead." if changes else _WHY_IDLE[reason],
    )


def _switches_autograd_off(statement: Statement) -> bool:
    node = statement.node
    calls = [item.context_expr for item in node.items] if isinstance(node, ast.With) else [getattr(node, "value", None)]
    switches = [call for call in calls if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(_SWITCHES)]
    return len(calls) == 1 and any(not any(getattr(given, "value", True) for given in call.args) for call in switches)
