"""Keep less of what piles up, or keep it on the host."""

import ast

from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.program import as_receiver
from gpumagic.fixes import keepers
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.edits import Editor
from gpumagic.record.census import Holding, as_typed
from gpumagic.record.changes import Edit
from gpumagic.record.names import names_in
from gpumagic.record.report import HOST


def views(evidence: Evidence, cause: Cause) -> Advice:
    holding, name = cause.holding, cause.finding.holder
    reason = f"`{name}` kept whole tensors alive through small views of them."
    changes = change(
        "clone", "none", reason, _with(evidence, holding, "clone()") if holding else None, saves=cause.finding.bytes
    )
    if holding and holding.kind == "tensor":
        return Advice(changes, "" if changes else f"Copy the part that you need: `{name} = {name}.clone()`.")
    return Advice(changes, "" if changes else f"Call `.clone()` on each slice before it goes into `{name}`.")


def pile(evidence: Evidence, cause: Cause) -> Advice:
    holding, name, saves = cause.holding, as_typed(cause.finding.holder or ""), cause.finding.bytes
    if holding is None or holding.kind == "hooks":
        return Advice(words="Register each hook once, or call `.remove()` on the handle that registering it returns.")
    if holding.type_name == "cycle":
        return Advice(
            words="`itertools.cycle` stores everything that it has yielded. Use a generator that starts again instead: "
            "`(batch for _ in itertools.count() for batch in loader)`."
        )
    if holding.kind == "cache":
        callers = (
            statement for statement in evidence.program.simple if statement.loops and name in names_in(statement.node)
        )
        statement = next(callers, None) or evidence.program.in_cell(cause.site and cause.site.line)
        clear = f"{name}.cache_clear()"
        edit = Editor(evidence).insert(statement, clear, "before") if statement and statement.loops else None
        if edit:
            words = "Or give the cache a small `maxsize`."
        else:
            words = f"Run `{name}.cache_clear()`, and give the cache a small `maxsize`."
        return Advice(change("clear-cache", "slower", f"`{name}` kept every result.", edit, saves=saves), words)
    if not keepers.find_keepers(evidence, holding) and name != holding.path and holding.kind == "fresh":
        return Advice(
            words="It is a variable of a function that the cell calls. Give that function less to do at a time."
        )
    shorter = f"keep only what you need of each entry, or empty `{name}` after use."
    if cause.finding.device == HOST:
        return Advice(words=f"If you do not need them all, {shorter}")
    edit = _without_the_move(evidence, holding) or _with(evidence, holding, "cpu()")
    changes = change("keep-on-cpu", "slower", f"`{name}` piled up on the GPU.", edit, saves=saves)
    on_host = f"Then `{name}` is on the CPU, and you" if changes else f"Keep `{name}` on the CPU, and"
    return Advice(changes, f"{on_host} move one batch at a time. Or {shorter}")


def joined(evidence: Evidence, cause: Cause) -> Advice:
    found = cause.holding and keepers.concatenation(evidence.program, cause.holding)
    if not found:
        return Advice(words="It is longer after each round. Do fewer rounds at a time, or keep it on the CPU.")
    statement, pieces = found
    if cause.finding.device == HOST:
        return Advice(words="Append the pieces to a list, and call `torch.cat` once after the loop.")
    edit = Editor(evidence).replace(
        statement, statement.rewritten({node: f"{as_receiver(statement, node)}.cpu()" for node in pieces})
    )
    reason = f"`{cause.finding.holder}` was gathered on the GPU."
    return Advice(
        change("keep-on-cpu", "slower", reason, edit, saves=cause.finding.bytes, caveat="That gathers it on the CPU.")
    )


def _with(evidence: Evidence, holding: Holding, method: str) -> Edit | None:
    found = keepers.find_keepers(evidence, holding)
    edits = (
        Editor(evidence).replace(keeper.statement, keepers.with_method(keeper, holding, method, ())) for keeper in found
    )
    return next(filter(None, edits), None)


def _without_the_move(evidence: Evidence, holding: Holding) -> Edit | None:
    """Where the last thing that happens to an entry is that it goes to the GPU."""
    for keeper in keepers.find_keepers(evidence, holding)[:1]:
        value = keeper.values[0]
        if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and len(value.args) <= 1:
            goes_to_gpu = value.func.attr == "to" and not any(
                getattr(node, "id", "") == "torch" for a in value.args for node in ast.walk(a)
            )
            if value.func.attr == "cuda" or goes_to_gpu:
                code = keeper.statement.rewritten({value: keeper.statement.code(value.func.value)})
                return Editor(evidence).replace(keeper.statement, code)
    return None
