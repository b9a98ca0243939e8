"""Let go of what nothing needs any more."""

from collections import defaultdict

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.findings.second_step import SecondStep
from gpumagic.diagnose.findings.stale_variables import Stale
from gpumagic.diagnose.program import Statement
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.edits import Editor
from gpumagic.fixes.memory_peak import MemoryPeak, peak_of
from gpumagic.fixes.rules import batches, optimizers
from gpumagic.record.census import Holding, root_of
from gpumagic.record.changes import Change, Edit
from gpumagic.record.names import names_in
from gpumagic.record.units import quoted, size

_IF_DONE = "Do that only if you no longer need it."
_CURES = {
    "method": "An object stores its own bound method `{}`. Call it by name, or keep a `weakref.WeakMethod`.",
    "closure": "The inner function `{0}` is part of what it refers to. Set `{0} = None` when done, or move it out.",
    "lambda": "An object stores a `lambda` that refers back to it. Make that a method.",
    "frame": "`{}` keeps a caught exception, which holds its frame. Keep `str(error)` instead.",
    "class": "`{}` objects refer back to their owner, or to each other. Make the back reference a `weakref`.",
}


def stale_variables(evidence: Evidence, cause: Cause) -> Advice:
    """An assignment works whether or not the variable exists, so the cell still runs in a fresh kernel."""
    editor = Editor(evidence)
    names = quoted(cause.paths, 5)
    edit = editor.at_top(f"{' = '.join(cause.paths)} = None\n{editor.free()}")
    successors = "ones" if len(cause.paths) > 1 else "one"
    reason = f"{names} from an earlier run stayed alive until the cell had made the new {successors}."
    is_graphs = cause.details_as(Stale).is_graphs
    words = "If this cell does not train, also run the model under `torch.no_grad()`." if is_graphs else ""
    return Advice(change("release-first", "none", reason, edit, saves=cause.finding.bytes), words)


def kept_by_ipython(evidence: Evidence, cause: Cause) -> Advice:
    editor, reason = Editor(evidence), f"IPython kept tensors in `{cause.paths[0]}`."
    words = "A `;` after a cell's last line prevents it." if cause.kind == "output" else ""
    return Advice(change("free", "none", reason, editor.at_top(editor.free()), saves=cause.finding.bytes), words)


def leftover(evidence: Evidence, cause: Cause) -> Advice:
    editor, name, saves = Editor(evidence), cause.paths[0], cause.finding.bytes
    uses = [
        statement
        for statement in evidence.program.simple
        if statement.in_cell and not statement.function and names_in(statement.node) & set(cause.paths)
    ]
    if not all(map(str.isidentifier, cause.paths)):
        return Advice(words=f"Run {editor.written('%gpufree', name)}.")
    if cause.kind == "loaded-weights" and uses and not uses[-1].loops:
        edit, reason = editor.insert(uses[-1], f"del {name}"), f"`{name}` had been loaded into the model."
        return Advice(change("delete", "variables", reason, edit, saves=saves, caveat=_IF_DONE))
    if uses:
        return Advice(words=f"Run {editor.written('%gpufree', *cause.paths)} when you no longer need it.")
    edit = editor.at_top(f"{' = '.join(cause.paths)} = None\n{editor.free()}")
    if cause.kind == "orphaned-optimizer":
        return Advice(change("delete", "none", f"Nothing used `{name}`.", edit, saves=saves))
    return Advice(change("delete", "variables", f"Nothing used `{name}`.", edit, saves=saves, caveat=_IF_DONE))


def kept_models(evidence: Evidence, cause: Cause) -> Advice:
    name = cause.paths[0]
    if cause.holding and cause.holding.type_name == "Accelerator":
        return Advice(words=f"Call `{name}.free_memory()` when you are done with each model, and once now.")
    return Advice(
        words=f"Take each model out of `{name}` when you are done with it, or keep only its weights, on the CPU."
    )


def cycles(evidence: Evidence, cause: Cause) -> Advice:
    if cause.paths:
        return Advice(
            words=f"Call `gc.collect()` before you run the cell again. "
            f"And keep less in `{cause.paths[0]}`, or empty it sooner."
        )
    link, statement = cause.holding and cause.holding.through, evidence.program.in_cell(cause.site and cause.site.line)
    cure = _CURES[link.form].format(link.name) if link else "Break the cycle, or make one of its links a `weakref`."
    body = getattr(statement.loops[-1], "body", []) if statement and statement.loops else []
    edit = Editor(evidence).insert(evidence.program.of(body[-1]), "gc.collect()") if body else None
    changes = change(
        "collect", "slower", "Reference cycles held tensors until the collector ran.", edit, saves=cause.finding.bytes
    )
    if changes:
        return Advice(changes, f"That is slow, so it is better to have no cycle. {cure}")
    return Advice(words=f"{cure} Until then, `gc.collect()` frees the memory.")


def unreachable(evidence: Evidence, cause: Cause) -> Advice:
    activity = evidence.activity
    if any(site.phase is None for site in activity.sites_where("packs")):
        return Advice(
            words="If the pack hook returns the tensor itself, make it return `tensor.detach()`. "
            "Otherwise the graph is a cycle that is never collected."
        )
    if any(backward.keeps_graph for backward in activity.backwards):
        return Advice(
            words="If it calls `backward(create_graph=True)`, use `torch.autograd.grad`, "
            "or set each `.grad` to `None` afterwards."
        )
    where = f"what {place} calls" if (place := evidence.place(cause.site)) else "the libraries that the cell calls"
    return Advice(words=f"Only C++ or a library's own variables hold it. Look for a cache or a hook in {where}.")


def unused_variables(peak: MemoryPeak) -> Advice:
    """Large variables from earlier, that this cell never mentions."""
    evidence, by_root = peak.evidence, defaultdict[str, list[Holding]](list)
    for holding in evidence.census.holdings:
        if holding.root.isidentifier() and holding.kind != "fresh":
            by_root[holding.root].append(holding)
    sizes = {
        root: evidence.bytes_by_device({number for holding in held for number in holding.reach})[peak.device]
        for root, held in by_root.items()
    }
    least, chosen = thresholds.CULPRIT_SHARE * peak.demand, dict[str, None]()
    called = {root_of(module.path) for module in evidence.modules}
    large = [root for root in sizes if sizes[root] >= least and not peak.is_hopeless]
    for root in sorted(large, key=lambda root: -sizes[root]):
        names = [root, *sorted({root_of(alias) for holding in by_root[root] for alias in holding.aliases})]
        if not any(name in called or evidence.program.mentions(name) for name in names):
            chosen |= dict.fromkeys(names)
            freed = evidence.freed_by([holding for name in chosen for holding in by_root.get(name, ())])
            count = evidence.bytes_by_device(freed)[peak.device]
            if count >= max(evidence.shortfall, least):
                edit = peak.editor.at_top(peak.editor.free(*chosen))
                caveat = f"Do that only if you are done with it: this cell does not use its {size(count)}."
                return Advice(
                    change("delete", "variables", f"The cell does not use `{root}`.", edit, saves=count, caveat=caveat)
                )
    return Advice()


def carried_over(evidence: Evidence, cause: Cause) -> Advice:
    carried, assignments, excess, first = cause.details_as(SecondStep)
    removable = sum(carried.variables[name] for name in assignments)
    changes = list[Change]()
    if removable:
        reason = f"{quoted(assignments)} from the last step stayed alive during the next."
        changes += change("release-each-step", "none", reason, _released(evidence, assignments), saves=removable)
    if carried.gradients >= 0.05 * carried.total:
        reason = "The last step's gradients stayed alive during the next forward pass."
        changes += change("clear-earlier", "none", reason, _cleared(evidence), saves=carried.gradients)
    changes.sort(key=lambda option: -(option.saves or 0))
    needed = 0.25 * carried.total if excess is None else excess
    if changes and (changes[0].saves or 0) >= needed:
        return Advice(changes)
    if (saves := sum(option.saves or 0 for option in changes)) >= needed and changes[1:]:
        edits = (edit for option in changes for edit in option.edits)
        return Advice(
            change("release-each-step", "none", " ".join(option.reason for option in changes), *edits, saves=saves)
        )
    peak = peak_of(evidence, cause.finding.device)
    if excess is None or peak is None:
        return Advice(words="" if carried.state else "Release it before the next step begins.")
    blocks = first.blocks if first else []
    per_batch = sum(block.size for block, category in blocks if category in ("activations", "temporaries"))
    excess += peak.parts.parameters  # The gradients of one part stay during the next.
    if per_batch > excess and any(smaller := batches.in_pieces(peak, thresholds.HEADROOM * (1 - excess / per_batch))):
        return smaller
    return Advice(words=f"A smaller batch cannot make up for it. {optimizers.less_state(peak).words}".strip())


def _released(evidence: Evidence, assignments: dict[str, Statement]) -> Edit | None:
    """Setting it to None just before it is assigned again leaves the last value for the code after the loop."""
    first = min(assignments.values(), key=lambda statement: statement.node.lineno)
    return Editor(evidence).insert(first, f"{' = '.join(assignments)} = None", "before")


def _cleared(evidence: Evidence) -> Edit | None:
    """Only where every forward pass is followed by `zero_grad()` before its `backward()`, so nothing adds up."""
    forward = next(
        (model_call for model_call in evidence.activity.calls if model_call.with_grad and model_call.stack), None
    )
    backward = next((statement for statement, _ in evidence.program.calls("backward")), None)
    on_the_way = filter(None, (evidence.program.at(*place) for place in forward.stack[::-1])) if forward else ()
    model = next((statement for statement in on_the_way if backward and statement.function is backward.function), None)
    if model and backward:
        for statement, call in evidence.program.calls("zero_grad"):
            if statement.parents == backward.parents and model.last_line < call.lineno <= backward.node.lineno:
                return Editor(evidence).insert(model, statement.code(call), "before")
    return None
