"""Correct a cell, and check the correction in a simulation."""

import shlex
from collections.abc import Sequence

from gpumagic.api import replay, simulating
from gpumagic.api.failures import keeps_nothing_on_failure
from gpumagic.api.fix_search import Search
from gpumagic.api.fix_trials import Outcome, Trials
from gpumagic.api.measuring import release_earlier_failure
from gpumagic.api.report import Report
from gpumagic.api.workspace import Workspace
from gpumagic.display.fixed_cell import Fix, Step
from gpumagic.dryrun.gpu_models import parse_size
from gpumagic.fixes import patching
from gpumagic.fixes.diffs import unified
from gpumagic.fixes.patching import Patched
from gpumagic.internals import cuda
from gpumagic.record.changes import Change
from gpumagic.record.report import HOST, CellText, Finding
from gpumagic.record.units import size

_ANY_GPU = "1TiB"
"""For a cell that ran on the CPU, where the simulation only shows whether it still runs."""
_NO_CELL = "There is no cell to fix yet. Measure one with `%%gpumem`, or pass a report."


@keeps_nothing_on_failure
def fix(
    report: Report | None = None,
    *,
    on: str | None = None,
    within: int | str | None = None,
    context: int | str | None = None,
    time_limit: float = simulating.DEFAULT_SECONDS,
) -> Fix:
    """Correct the cell behind a report. In a notebook the default is the last that was measured or ran out of memory.

    The result has the source as `.cell`, with `.fits`, `.peak` and `.changes`. Nothing runs, and no file changes.
    """
    return fix_in(Workspace.of_caller(), report, on, within, context, time_limit, quiet=True)


def fix_in(
    workspace: Workspace,
    report: Report | None,
    on: str | None,
    within: int | str | None,
    context: int | str | None,
    seconds: float,
    quiet: bool,
) -> Fix:
    subject, limit = _subject(workspace, report), _limit(within)
    record = subject._record if isinstance(subject, Report) else None
    text = record.cell if record else subject
    assert isinstance(text, CellText)
    if isinstance(subject, Report) and subject._machine:
        on, context = on or subject._machine[0], context or subject._machine[1]
    used_gpu = record is None or record.simulated or any(name != HOST for name in record.devices)
    if on is None and not used_gpu and limit is not None:
        raise ValueError("`--within` is for a GPU, and this cell used none. Name one with `--on`, as in `--on T4`.")
    findings, on_host = (
        [each for each in record.findings if each.is_fault] if record else [],
        on is None and not used_gpu,
    )
    # The simulation sees neither the host's memory nor values, so these come from the report.
    seen = [each for each in findings if each.device in (HOST, None) or each.code == "unused-gradients"]
    defined = set(workspace.namespace)
    version, steps = _with_changes(workspace, text, seen, defined)
    left = [each for each in seen if not each.changes or each.changes[0] not in [step.change for step in steps]]
    if on_host and not steps:
        failed = [each for each in record.findings if each.code == "out-of-memory"] if record else []
        return Fix(version.source, None, None, advice=tuple(failed + left))
    notes = release_earlier_failure(workspace)
    earlier = subject._cells[:-1] if isinstance(subject, Report) else ()
    cells = [*earlier, simulating.cell_of(workspace, CellText("<cell>", 1, version.lines), None)]
    try:
        setting = simulating.make_setting(workspace, cells, _ANY_GPU if on_host else on, context)
    except simulating.UnsendableError as error:
        return _unchecked(workspace, text, record.findings if record else (), defined, [*notes, f"{error}"])
    with simulating.simulator(setting, quiet) as (running, tell):
        trials = Trials(workspace, setting, running, simulating.checked_seconds(seconds), tell)
        if limit:
            trials.tighten(limit)
        start = trials.run(version, "the cell as it is")
        if start.result.trace is None:
            return _unchecked(
                workspace, text, record.findings if record else (), defined, [*notes, f"{start.result.obstacle}."]
            )
        if on_host:
            return _checked_on_host(workspace, start, steps, seen, left)
        search = Search(trials, start, defined)
        search.run()
        best = search.best
    has_fitted = search.fits_in_pieces and best.excess <= 0
    fits = (True if best.result.is_complete else None) if has_fitted else False
    uses_gpu = bool(best.result.trace and best.result.trace.devices)
    notes += [
        *replay.in_words([each.text for each in setting.cells]),
        *best.result.notices,
        *([] if uses_gpu else [simulating.NO_CARD_USED]),
    ]
    notes += [
        f"Not used, because it loses a variable: {change.reason} The peak would be {size(peak)}."
        for change, peak in search.unused
    ]
    advice = [each for each in best.findings if each.device != HOST and (each.severity == "problem" or not has_fitted)]
    return Fix(
        best.version.source,
        fits if uses_gpu else None,
        best.peak if uses_gpu else None,
        (*steps, *search.steps),
        gpus=simulating.cards_in_words(setting),
        room=limit or min(card.room for card in setting.cards),
        peak_before=search.first.peak,
        diffs=_diffs(workspace, best.version),
        advice=(*left, *advice),
        notes=tuple(notes),
        first_line=_simulating_line(on, context) if on and not earlier and not cuda.has_driver() else "",
    )


def _simulating_line(on: str, context: int | str | None) -> str:
    amount = f"{context}B" if isinstance(context, int) else context
    return shlex.join(["%%gpumem", "--on", on, *(["--context", amount] if amount else [])]) + "\n"


def _subject(workspace: Workspace, report: Report | None) -> Report | CellText:
    if report is not None and not isinstance(report, Report):
        raise TypeError(f"Pass a report from `measure` or `%%gpumem -v NAME`, not {type(report).__name__}.")
    subject = report or workspace.last_cell()
    if subject is None:
        raise ValueError(_NO_CELL)
    if isinstance(subject, Report) and (not subject._record.cell.lines or subject._is_of_function):
        raise ValueError("This report has no cell to correct. Measure a cell or a `with` block, and pass that report.")
    return subject


def _limit(within: int | str | None) -> int | None:
    limit = parse_size(within) if isinstance(within, str) else within
    if within is not None and (type(limit) is not int or limit <= 0):
        raise ValueError(f"The goal should be a size such as 8GiB, not {within!r}.")
    return limit


def _with_changes(
    workspace: Workspace, text: CellText, findings: Sequence[Finding], defined: set[str]
) -> tuple[Patched, list[Step]]:
    """With each finding's first change, unless it loses a variable or meets another's lines."""
    taken: list[Change] = []
    version = patching.patched(text, [], workspace.read) or Patched(text.lines)
    for change in (each.changes[0] for each in findings if each.changes and each.changes[0].cost != "variables"):
        edits = [edit for each in taken for edit in each.edits]
        is_free = change not in taken and not any(patching.overlap(a, b) for a in change.edits for b in edits)
        if is_free and (found := patching.patched(text, [*edits, *change.edits], workspace.read, defined)):
            version = found
            taken.append(change)

    def lines(change: Change) -> tuple[str, ...]:
        sources = (
            (text.lines, each, text.first) if each.file == text.file else (workspace.read(each.file).lines, each, 1)
            for each in change.edits
        )
        return tuple(line for source in sources for line in patching.difference(*source))

    return version, [Step(change, lines(change)) for change in taken]


def _unchecked(
    workspace: Workspace, text: CellText, findings: Sequence[Finding], defined: set[str], notes: list[str]
) -> Fix:
    wanted = [each for each in findings if each.is_fault or each.code == "out-of-memory"]
    version, steps = _with_changes(workspace, text, wanted, defined)
    hint = [] if findings else ["Add `%%gpumem` to the cell and run it, to see the cause."]
    advice = tuple(each for each in wanted if not each.changes)
    return Fix(
        version.source,
        None,
        None,
        tuple(steps),
        diffs=_diffs(workspace, version),
        advice=advice,
        notes=(*notes[:-1], *hint),
        obstacle=notes[-1],
    )


def _checked_on_host(
    workspace: Workspace, outcome: Outcome, steps: list[Step], seen: list[Finding], left: list[Finding]
) -> Fix:
    graphs = {each.holder for each in seen if each.code == "graph-retained" and each not in left}
    remaining = [each for each in outcome.findings if each.code == "graph-retained" and each.holder in graphs]
    checked = "In a simulation the fixed cell runs" + (
        " to its end" if outcome.result.is_complete else ", as far as it was followed"
    )
    checked += ", and keeps none of those graphs." if graphs and not remaining else "."
    notes = (checked, "The CPU's memory is not simulated. Run it under `%%gpumem --vs` to see what it saves.")
    return Fix(
        outcome.version.source,
        None,
        None,
        tuple(steps),
        diffs=_diffs(workspace, outcome.version),
        advice=(*left, *remaining),
        notes=notes,
    )


def _diffs(workspace: Workspace, version: Patched) -> tuple[str, ...]:
    return tuple(unified(file, workspace.read(file).lines, lines) for file, lines in version.files.items())
