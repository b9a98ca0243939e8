"""Make the optimizer's update, or its state, smaller."""

import ast

from gpumagic.diagnose.program import calls_in, receiver_of
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.record.census import root_of
from gpumagic.record.changes import Edit
from gpumagic.record.units import size

_WAYS_TO_STEP = ("foreach", "fused")


def one_tensor_at_a_time(peak: MemoryPeak) -> Advice:
    """One tensor at a time still needs three temporaries: two of its own, and one left from the last."""
    temporaries = peak.parts.temporaries
    largest = max((block.size for block, category in peak.blocks if category == "parameters"), default=0)
    if peak.site.phase != "optimizer" or not peak.on_gpu or temporaries < max(1, 3 * (peak.requested or largest)):
        return Advice()
    reason = "The optimizer updated all weights at once, with a temporary copy of them."
    if changes := change("foreach-off", "slower", reason, _without_foreach(peak), saves=temporaries):
        return Advice(changes, "It then updates one tensor at a time. The batch is not the cause.")
    return Advice(
        words="Pass `foreach=False` to the optimizer, so that it updates one tensor at a time. "
        "The batch is not the cause."
    )


def _without_foreach(peak: MemoryPeak) -> Edit | None:
    """Where the optimizer is made, or at the top for one from an earlier cell."""
    paths = [optimizer.path for optimizer in peak.evidence.census.optimizers]
    steps = calls_in(peak.statement.node, "step") if peak.statement else []
    if not steps:
        return None
    owner = receiver_of(steps[0])
    candidates = map(ast.unparse, (owner, *steps[0].args))  # As in `scaler.step(optimizer)`.
    name = next((code for code in candidates if code in paths or code.isidentifier()), None)
    built = next(
        (
            statement
            for statement in peak.evidence.program.simple
            if ast.unparse(statement.node).startswith(f"{name} = ")
        ),
        None,
    )
    statement, call = (built, getattr(built.node, "value", None)) if built else (peak.statement, owner)
    has_chosen = any(keyword.arg in _WAYS_TO_STEP for keyword in getattr(call, "keywords", ()))
    if statement and isinstance(call, ast.Call) and not has_chosen:
        return peak.editor.replace(statement, statement.with_keyword(call, "foreach", "False"))
    return peak.editor.at_top(f'for group in {name}.param_groups: group["foreach"] = False') if name in paths else None


def state_on_the_host(peak: MemoryPeak) -> Advice:
    """A step that failed may have made only a part of its state."""
    state = peak.parts.optimizer
    if peak.site.phase == "optimizer":
        state = max(state, 2 * peak.parts.gradients)
    kinds = {run.identity: run.kind for run in peak.evidence.trace.optimizers}
    paths = [
        optimizer.path
        for optimizer in peak.evidence.census.optimizers
        if kinds.get(optimizer.identity, "") != "LBFGS" and not optimizer.orphans
    ]
    has_state = peak.parts.optimizer or (peak.site.phase == "optimizer" and "LBFGS" not in kinds.values())
    if not peak.on_gpu or not has_state or 8 * state < peak.demand or state > peak.host_room:
        return Advice()
    reason = "The optimizer's state now waits on the CPU, and comes to the GPU in parts for each step."
    activity = peak.evidence.activity
    trained = dict.fromkeys(
        activity.modules[call.module].path for call in activity.calls if call.start in activity.used
    )
    if paths and all(map(str.isidentifier, paths)):
        edit = peak.editor.command("%offload", paths)
    else:  # A trainer or a function makes the optimizer, and may not have made it yet.
        edit = peak.editor.command("%offload", [path for path in trained if root_of(path).isidentifier()], state=True)
    changes = change("offload-optimizer", "slower", reason, edit, saves=state + peak.parts.temporaries)
    return Advice(changes, f"The CPU then needs about {size(state)}." if changes else "")


def less_state(peak: MemoryPeak) -> Advice:
    has_state = peak.parts.optimizer or peak.site.phase == "optimizer"
    if 2 * peak.weights < peak.demand:
        return Advice()
    if not (peak.parts.gradients or has_state):
        return Advice(
            words="The weights alone fill the device, whatever the batch. It takes a smaller model, or a larger device."
        )
    lighter = ", or use an optimizer with less state, such as Adafactor or plain SGD" if has_state else ""
    return Advice(
        words=f"The weights and what training adds to them fill the device. Freeze what need not learn{lighter}."
    )
