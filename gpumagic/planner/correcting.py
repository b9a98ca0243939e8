"""Correct a cell or a script, and say what the simulations showed."""

import dataclasses
from collections.abc import Callable, Sequence

from gpumagic.display.fixed_cell import Fix, ShownChange
from gpumagic.dryrun.job import SimulationSetup
from gpumagic.fixes import patching
from gpumagic.fixes.diffs import unified
from gpumagic.fixes.patching import Patched
from gpumagic.fixes.rules import other_gpus
from gpumagic.planner import replay, simulation
from gpumagic.planner.search import Search
from gpumagic.planner.trials import Outcome, Trials
from gpumagic.record.changes import Change, Edit
from gpumagic.record.report import HOST, CellText, Finding
from gpumagic.record.units import shape, size
from gpumagic.workspace import Workspace

_ONLY_SEEN_FOR_REAL = ("unused-gradients", "stale-variables")
Take = Callable[[Change, Patched, tuple[str, ...], bool], bool]
"""Gets a change, the cell with it, its lines, and whether it is meant to alter the numbers. False refuses it."""


def correct_cell(trials: Trials, text: CellText, findings: Sequence[Finding], limit: int | None, on_host: bool) -> Fix:
    """`findings` are those of its report. Of a cell that ran `on_host`, a simulation only shows that it still runs."""
    workspace, seen = trials.workspace, only_seen_for_real(findings)
    start = _start(trials, limit)
    if start.result.trace is None:
        return unchecked(workspace, text, findings, f"{start.result.obstacle}.")
    search = Search(trials, start)
    _take_changes(workspace, text, seen, search.take_from_report)
    search.run(may_add=not on_host)
    kinds = {step.change.kind for step in search.steps}
    left = [finding for finding in seen if not finding.changes or finding.changes[0].kind not in kinds]
    if on_host:
        return _checked_on_host(workspace, search, seen, left)
    fixed = _checked_on_gpus(trials.setup, search, limit)
    advice = (*left, *fixed.advice) or (() if fixed.steps else reported(findings, with_failure=not fixed.fits))
    return dataclasses.replace(fixed, advice=advice, diffs=_diffs(workspace, search.best.version))


def correct_script(trials: Trials, limit: int | None) -> tuple[Fix, Patched]:
    start = _start(trials, limit)
    if start.result.trace is None:
        return Fix("", None, None, obstacle=f"{start.result.obstacle}.", is_script=True), start.version
    search = Search(trials, start)
    search.run()
    fixed = _checked_on_gpus(trials.setup, search, limit)
    return dataclasses.replace(fixed, is_script=True, arguments=search.best.version.words), search.best.version


def only_seen_for_real(findings: Sequence[Finding]) -> list[Finding]:
    """The simulation sees neither the host's memory, nor values, nor all holders of an earlier run's graphs."""
    return [
        finding
        for finding in findings
        if finding.is_fault and (finding.device in (HOST, None) or finding.code in _ONLY_SEEN_FOR_REAL)
    ]


def _start(trials: Trials, limit: int | None) -> Outcome:
    if limit:
        trials.tighten(limit)
    start = trials.run(trials.versions.original, "the code as it is")
    return start if start.result.trace else trials.explore(start)  # The other side of a guess may run.


def _checked_on_gpus(setup: SimulationSetup, search: Search, limit: int | None) -> Fix:
    best, result = search.best, search.best.result
    has_fitted, uses_gpu = best.excess <= 0, bool(result.trace and result.trace.devices)
    assumptions = simulation.assumptions_of(result) if has_fitted and result.is_complete else ()
    is_unsure = has_fitted and (not result.is_complete or bool(assumptions))
    fits = None if is_unsure else has_fitted
    notes = [*replay.in_words([cell.text for cell in setup.cells]), *result.notices, *search.notes]
    advice = [
        finding
        for finding in best.findings
        if finding.device != HOST and (finding.severity == "problem" or not has_fitted)
    ]
    has_run_out = search.first.excess > 0
    if has_run_out:
        notes = [*_about_the_peak(search), *notes]
    leaks = [
        finding for finding in best.findings if finding.is_fault and finding.bytes and finding.severity == "problem"
    ]
    return Fix(
        best.version.source,
        fits if uses_gpu else None,
        best.peak if uses_gpu else None,
        search.steps,
        gpus=simulation.gpus_in_words(setup),
        room=limit or min(gpu.room for gpu in setup.gpus),
        peak_before=search.first.peak,
        advice=tuple(advice),
        notes=(*notes, *([] if uses_gpu else [simulation.NO_GPU_USED])),
        assumptions=assumptions,
        is_proved=has_fitted and (result.is_complete if has_run_out else not leaks),
    )


def _about_the_peak(search: Search) -> list[str]:
    """What is left to try, and if nothing fits, why not."""
    first, last = search.first.at_peak, search.best.at_peak
    notes = [other_gpus.idle_gpu(first).words] if first else []
    blocks = [block for block, _ in last.blocks] if last else []
    newest = max(blocks, key=lambda block: (bool(block.origin and block.origin.operator), block.born), default=None)
    if last and newest and search.best.excess > 0:
        words = f"The smallest peak that gpumagic can reach is {size(search.best.peak)}."
        if newest.origin and newest.origin.operator:
            where = f" on {place}" if (place := last.evidence.place(last.site)) else ""
            words += f" It comes when `{newest.origin.operator}`{where} makes a tensor of shape "
            words += f"{shape(newest.origin.form.shape)}, with {size(newest.size)}."
        elif newest.origin:
            words += " That much is on the GPU before the cell can change anything."
        if last.weights:
            words += f" Weights, gradients and optimizer state then take {size(last.weights)}."
        if not search.best.result.finds_room and search.best.peak <= min(search.goal.values()):
            words += " The tensors would fit, but the gaps between them could leave no room for a large one."
        notes.insert(0, words)
    return list(filter(None, notes))


def reported(findings: Sequence[Finding], with_failure: bool = True) -> tuple[Finding, ...]:
    return tuple(finding for finding in findings if finding.is_fault or (with_failure and finding.is_failure))


def _take_changes(workspace: Workspace, text: CellText, findings: Sequence[Finding], take: Take) -> None:
    """Offer each finding's first change, unless it loses a variable or meets another's lines."""
    edits: list[Edit] = []
    for finding in findings:
        if not finding.changes:
            continue
        change = finding.changes[0]
        is_about_training = finding.bytes is None or change.kind == "add-to-optimizer"
        if change.cost == "variables" or (change.cost == "numbers" and not is_about_training):
            continue
        own = patching.edits_of(change)
        if all(edit in edits for edit in own) or patching.overlap(own, edits):
            continue
        version = patching.patched(text, [*edits, *own], workspace.read, set(workspace.namespace))
        if version and take(change, version, _lines(workspace, text, own), change.cost == "numbers"):
            edits += own


def _lines(workspace: Workspace, text: CellText, edits: Sequence[Edit]) -> tuple[str, ...]:
    lines = []
    for edit in edits:
        source, first = (text.lines, text.first) if edit.file == text.file else (workspace.read(edit.file).lines, 1)
        lines += patching.difference(source, edit, first)
    return tuple(lines)


def unchecked(workspace: Workspace, text: CellText, findings: Sequence[Finding], why: str) -> Fix:
    """Unknown is not "the same results", so each change counts as one that alters the numbers."""
    versions, steps = [patching.patched(text, [], workspace.read) or Patched(text.lines)], list[ShownChange]()

    def take(change: Change, version: Patched, lines: tuple[str, ...], _: bool) -> bool:
        versions.append(version)
        steps.append(ShownChange(dataclasses.replace(change, cost="numbers"), lines))
        return True

    _take_changes(workspace, text, reported(findings), take)
    kinds = {step.change.kind for step in steps}
    advice = tuple(
        finding for finding in reported(findings) if not finding.changes or finding.changes[0].kind not in kinds
    )
    notes = [] if findings else ["Add `%%gpumem` to the cell and run it, to see the cause."]
    diffs = _diffs(workspace, versions[-1])
    return Fix(
        versions[-1].source, None, None, tuple(steps), diffs=diffs, advice=advice, notes=tuple(notes), obstacle=why
    )


def _checked_on_host(workspace: Workspace, search: Search, seen: list[Finding], left: list[Finding]) -> Fix:
    best = search.best
    graphs = {finding.holder for finding in seen if finding.code == "graph-retained" and finding not in left}
    remaining = [finding for finding in best.findings if finding.code == "graph-retained" and finding.holder in graphs]
    checked = "In a simulation the fixed cell runs"
    checked += " to its end" if best.result.is_complete else ", as far as it was followed"
    checked += ", and keeps none of those graphs." if graphs and not remaining else "."
    notes = [checked, "The CPU's memory is not simulated. Run it under `%%gpumem --vs` to see what it saves."]
    return Fix(
        best.version.source,
        None,
        None,
        search.steps,
        diffs=_diffs(workspace, best.version),
        advice=(*left, *remaining),
        notes=(*(notes if search.steps else ()), *search.notes),
        is_proved=not remaining,
    )


def _diffs(workspace: Workspace, version: Patched) -> tuple[str, ...]:
    return tuple(unified(file, workspace.read(file).lines, lines) for file, lines in version.files.items())
