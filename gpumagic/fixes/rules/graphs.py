"""Make no graph where none is needed, and keep none that has been used."""

import ast
from collections.abc import Sequence

from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.findings.retained_graphs import KeptGraphs
from gpumagic.diagnose.program import Statement, all_calls, as_receiver, calls_in
from gpumagic.diagnose.stores import Keeper
from gpumagic.fixes import keepers
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.edits import Editor
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.record.census import Holding
from gpumagic.record.changes import Change, Cost, Edit
from gpumagic.record.names import names_in
from gpumagic.record.report import HOST
from gpumagic.record.trace import Call

_NO_GRAD = "with torch.no_grad():"


def needless(evidence: Evidence, cause: Cause) -> Advice:
    changes = _without_autograd(evidence, cause.calls, cause.finding.bytes)
    return Advice(changes, "" if changes else f"Run that call under `{_NO_GRAD}`.")


def never_trained(peak: MemoryPeak) -> Advice:
    """The first forward pass failed, in a cell that has no code for training."""
    call, saved = peak.call, peak.parts.activations
    if call is None or peak.is_training is not None or saved < max(1, peak.evidence.shortfall):
        return Advice()
    changes = _without_autograd(peak.evidence, [call], saved)
    return Advice(changes, "Do that only if you will not call backward on its result." if changes else "")


def in_no_optimizer(peak: MemoryPeak) -> Advice:
    """Such as a teacher. Freezing it, unlike `no_grad`, still lets gradients through to its input."""
    call, evidence = peak.call, peak.evidence
    if call is None or call.training or not (call.with_grad and call.nodes) or peak.site.phase != "forward":
        return Advice()
    path, weights = evidence.modules[call.module].path, evidence.census.weights
    own = [weight for weight in weights if weight.model == path]
    is_left_out = any(weight.optimized for weight in weights) and not any(weights.optimized for weights in own)
    if not is_left_out or not any(weights.trainable for weights in own) or 2 * peak.parts.activations < peak.demand:
        return Advice()
    reason = f"`{path}` is in eval mode and in no optimizer, but its weights have `requires_grad`, so it keeps a graph."
    return Advice(change("freeze", "numbers", reason, peak.editor.command("%freeze", [path])), reason)


def retained(evidence: Evidence, cause: Cause) -> Advice:
    holding = cause.holding
    if holding is None or holding.graphs is None:
        return Advice()
    name, is_unused = holding.path, not holding.graphs.ran_backward
    is_awaited = any(holding.root in names_in(call.func) for _, call in evidence.program.calls("backward"))
    if is_unused and is_awaited and not evidence.made_here(holding.graphs.storages):
        release = Editor(evidence).written("%gpufree", holding.root)
        return Advice(words=f"It is left from before this run. Release it with {release}, and measure again.")
    if is_unused and is_awaited and not any(backward.keeps_graph for backward in evidence.activity.backwards):
        return Advice(
            words=f"Call `backward()` on each part as it is made, and not once on `{name}`. "
            "The gradients add up the same."
        )
    if holding.kind == "gradients":
        return Advice(
            words="Use `torch.autograd.grad(..., create_graph=True)` instead of `backward(create_graph=True)`."
        )
    changes = _without_autograd(evidence, cause.calls, cause.finding.bytes) if is_unused else []
    if cause.details == KeptGraphs(is_mostly_own=True) and holding.kind != "tensor":
        on_host = (
            [] if cause.finding.device == HOST else _detached(evidence, holding, cause.finding.bytes, "detach().cpu()")
        )
        less = (
            f"Most of it is the tensors themselves, so keep only what you need of each in `{name}`, "
            "and `.detach()` that."
        )
        return Advice(on_host, less)
    detached = _detached(evidence, holding, cause.finding.bytes, "detach()")
    changes += detached
    if changes:
        is_a_number = holding.scalars and changes == detached
        return Advice(changes, "For a plain number, use `.item()` instead." if is_a_number else "")
    if holding.kind == "optimizer":
        return Advice(words=f"Decorate `{holding.type_name}.step` with `@torch.no_grad()`, and detach what it stores.")
    if is_unused:
        return Advice(words=f"Compute what goes into `{name}` under `{_NO_GRAD}`, or `.detach()` it first.")
    example = f", such as `{holding.example}`," if holding.example != name else ""
    return Advice(words=f"Call `.detach()` on each tensor{example} before it goes into `{name}`.")


def _without_autograd(evidence: Evidence, calls: Sequence[Call], saves: int | None) -> list[Change]:
    firsts = list({call.stack: call for call in calls[::-1]}.values())
    edits = list(dict.fromkeys(_switch_off(evidence, call) for call in firsts))
    # One loop may cover several of the calls.
    outer = [edit for edit in edits if not any(_is_within(edit, other) for other in edits)]
    names = evidence.modules
    reason = f"`{names[calls[0].module].path}` made autograd graphs that no backward pass used." if calls else ""
    return change("no-grad", "none", reason, *outer, saves=saves)


def _is_within(edit: Edit | None, other: Edit | None) -> bool:
    if edit is None or other is None or edit is other:
        return False
    return other.file == edit.file and other.first <= edit.first <= other.last


def _switch_off(evidence: Evidence, call: Call) -> Edit | None:
    """Around the most code in which nothing was seen to need a graph."""
    activity, editor = evidence.activity, Editor(evidence)
    used = [other for other in activity.calls if other.start in activity.used]
    needed = {
        place
        for stack in [other.stack for other in used] + [backward.stack for backward in activity.backwards]
        for place in stack
    }
    # A graph that waits for its backward pass may be continued on the same line.
    last_backward = max((backward.end for backward in activity.backwards if backward.end < call.start), default=0)
    is_amid_training = any(last_backward < other.start <= call.end for other in used)

    def is_idle(statement: Statement) -> bool:
        lines = range(statement.node.lineno, statement.last_line + 1)
        trains = any(file == statement.source.file and line in lines for file, line in needed)
        return not trains and not calls_in(statement.node, "backward", "step", "grad")

    statement = None
    for file, line in call.stack:
        if (statement := evidence.program.at(file, line)) and not is_amid_training:
            for enclosing in (*map(evidence.program.of, statement.loops), statement):
                if is_idle(enclosing) and (edit := editor.wrap(enclosing, _NO_GRAD)):
                    return edit
    if statement is None or (node := _call_node(evidence, statement, call)) is None:
        return None
    if is_idle(statement) and _is_only_the_call(statement, node) and (edit := editor.wrap(statement, _NO_GRAD)):
        return edit
    on_the_line = (other for other in used if other.stack[-1:] == call.stack[-1:])
    if any(other.column == call.column if call.column else other.module == call.module for other in on_the_line):
        return None
    return editor.replace(statement, statement.rewritten({node.func: f"torch.no_grad()({statement.code(node.func)})"}))


def _call_node(evidence: Evidence, statement: Statement, call: Call) -> ast.Call | None:
    """The expression that made a call which was seen."""
    path = evidence.modules[call.module].path
    nodes = all_calls(statement.node)
    found = [node for node in nodes if node.end_col_offset == call.column]
    found = found or [node for node in nodes if ast.unparse(node.func).rpartition(".")[2] == path.rpartition(".")[2]]
    return found[0] if len(found) == 1 else None


def _is_only_the_call(statement: Statement, call: ast.Call) -> bool:
    """As in `target = teacher(x).logits.detach()`."""
    value = getattr(statement.node, "value", None) if isinstance(statement.node, ast.Assign) else None
    while value is not call and isinstance(value, ast.Attribute | ast.Subscript | ast.Call):
        if isinstance(value, ast.Call) and any(names_in(node) for node in value.args):
            return False
        value = value.func if isinstance(value, ast.Call) else value.value
    return value is call


def _detached(evidence: Evidence, holding: Holding, saves: int | None, method: str) -> list[Change]:
    editor, reason = Editor(evidence), f"`{holding.path}` kept the autograd graph of every pass."
    suspects = [held.root for held in evidence.census.holdings if held.attached or held.kind == "model"]
    closure = keepers.closure_return(evidence.program) if holding.kind == "optimizer" else None
    found = []
    candidates = [closure] if closure else keepers.find_keepers(evidence, holding)[:3]
    for keeper in candidates:
        statement = keeper.statement
        if keeper is closure:
            edit = editor.replace(statement, f"return {as_receiver(statement, keeper.values[0])}.detach()")
        elif keeper.feeds_itself:
            edit = _cut_between_steps(evidence, holding, keeper)
        else:
            edit = editor.replace(statement, keepers.with_method(keeper, holding, method, suspects))
        # Carried state is the one case in which backward has gone through the older graphs.
        cuts = keeper.feeds_itself and any(backward.keeps_graph for backward in evidence.activity.backwards)
        cost: Cost = "slower" if "cpu" in method else "none"
        caveat = "Gradients then no longer flow back into earlier passes." if cuts else ""
        found += change("detach", "numbers" if cuts else cost, reason, edit, saves=saves, caveat=caveat)
    return found[:1]


def _cut_between_steps(evidence: Evidence, holding: Holding, keeper: Keeper) -> Edit | None:
    """State that is carried from pass to pass is detached after each backward pass."""
    name, program = holding.path.partition(" (in ")[0], evidence.program
    value = f"{name}.detach()" if holding.kind == "tensor" else f"{holding.type_name}(part.detach() for part in {name})"
    places = [place for backward in evidence.activity.backwards[:1] for place in backward.stack]
    after = next((each for place in places if (each := program.at(*place)) and each.loops), None)
    if after is None or (name != holding.path and after.function is not keeper.statement.function):
        after = keeper.statement if name.isidentifier() else None
    return Editor(evidence).insert(after, f"{name} = {value}") if after else None
