"""Make the optimizer's update, or its state, smaller."""

import ast

from gpumagic.diagnose.program import calls_in
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.record.census import root_of
from gpumagic.record.units import size


def one_tensor_at_a_time(peak: MemoryPeak) -> Advice:
    """One tensor at a time still needs three temporaries: two of its own, and one left from the last."""
    parts, evidence = peak.parts, peak.evidence
    largest = (
        max((block.size for block, kind in peak.instant.blocks if kind == "parameters"), default=0)
        if peak.instant
        else 0
    )
    if peak.site.phase != "optimizer" or not peak.on_gpu or parts.temporaries < max(1, 3 * (peak.requested or largest)):
        return Advice()
    reason = "The optimizer updated all weights at once, with a temporary copy of them."
    paths = [optimizer.path for optimizer in evidence.census.optimizers]
    statement = peak.statement
    steps = calls_in(statement.node, "step") if statement else []
    owner = steps[0].func.value if steps and isinstance(steps[0].func, ast.Attribute) else None
    names = [ast.unparse(node) for node in (owner, *(steps[0].args if steps else ())) if node is not None]
    name = next((each for each in names if each in paths or each.isidentifier()), None)
    code = f'for group in {name}.param_groups:\n    group["foreach"] = False'
    built = next(
        (each for each in evidence.program.simple if name and ast.unparse(each.node).startswith(f"{name} = ")), None
    )
    call = getattr(built.node, "value", None) if built else owner
    if (
        (where := built or statement)
        and isinstance(call, ast.Call)
        and not any(keyword.arg in ("foreach", "fused") for keyword in call.keywords)
    ):
        arguments = [*map(where.code, (*call.args, *call.keywords)), "foreach=False"]
        edit = peak.editor.replace(where, where.rewritten({call: f"{where.code(call.func)}({', '.join(arguments)})"}))
    else:
        edit = peak.editor.at_top(code.replace("\n   ", "")) if name in paths else None
    changes = change("foreach-off", "slower", reason, edit, saves=parts.temporaries)
    words = (
        "It then updates one tensor at a time."
        if changes
        else "Pass `foreach=False` to the optimizer, so that it updates one tensor at a time."
    )
    return Advice(changes, f"{words} The batch is not the cause.")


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
    activity = peak.evidence.trace.activity
    trained = dict.fromkeys(
        activity.modules[call.module].path for call in activity.calls if call.start in activity.used
    )
    if paths and all(map(str.isidentifier, paths)):
        edit = peak.editor.command("%offload", paths)
    else:  # A trainer or a function makes the optimizer, and may not have made it yet.
        edit = peak.editor.command("%offload", [each for each in trained if root_of(each).isidentifier()], state=True)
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
