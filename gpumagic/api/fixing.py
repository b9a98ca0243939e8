"""Correct a cell, and check the correction in a simulation."""

import dataclasses
import shlex
from collections.abc import Sequence

import torch

from gpumagic.api.failures import keeps_nothing_on_failure
from gpumagic.api.measuring import release_earlier_failure
from gpumagic.api.report import Report
from gpumagic.display.fixed_cell import Fix
from gpumagic.dryrun.gpu_models import parse_size
from gpumagic.fixes import patching
from gpumagic.fixes.patching import Patched
from gpumagic.internals import cuda
from gpumagic.planner import correcting
from gpumagic.planner.setup import UnsendableError, cell_of, make_setup
from gpumagic.planner.simulation import DEFAULT_SECONDS, checked_seconds, simulator
from gpumagic.planner.trials import Trials
from gpumagic.planner.which_gpu import ANY_GPU
from gpumagic.record.report import HOST, CellText, Finding
from gpumagic.workspace import Workspace

_NO_CELL = "There is no cell to fix yet. Measure one with `%%gpumem`, or pass a report."


@keeps_nothing_on_failure
def fix(
    report: Report | None = None,
    *,
    on: str | None = None,
    within: int | str | None = None,
    context: int | str | None = None,
    time_limit: float = DEFAULT_SECONDS,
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
    findings = record.findings if record else ()
    on_host = on is None and not used_gpu
    seen = correcting.only_seen_for_real(findings)
    original = patching.patched(text, [], workspace.read) or Patched(text.lines)
    if on_host and not any(finding.changes for finding in seen):
        return Fix(original.source, None, None, advice=correcting.reported(findings))
    notes = release_earlier_failure(workspace)
    torch.cuda.empty_cache()  # New weights would settle in the large segments that the failed run left.
    earlier = subject._cells[:-1] if isinstance(subject, Report) else ()
    cell = cell_of(workspace, CellText("<cell>", 1, original.lines), None)
    cell = dataclasses.replace(cell, python=f"{cell.python}\n# {_mentioned(workspace, text, seen)}")
    try:
        setup = make_setup(workspace, [*earlier, cell], ANY_GPU if on_host else on, context)
    except UnsendableError as error:
        fixed = correcting.unchecked(workspace, text, findings, f"{error}")
    else:
        with simulator(setup, quiet) as (running, tell):
            trials = Trials(workspace, setup, running, checked_seconds(seconds), tell)
            fixed = correcting.correct_cell(trials, text, findings, limit, on_host)
    first_line = _simulating_line(on, context) if on and not earlier and not cuda.has_driver() else ""
    return dataclasses.replace(fixed, notes=(*notes, *fixed.notes), first_line=first_line)


def _mentioned(workspace: Workspace, text: CellText, findings: Sequence[Finding]) -> str:
    """What a change may name must travel too: the variables in the report's changes, and the user's classes."""
    changes = (change for finding in findings for change in finding.changes[:1])
    versions = filter(None, (patching.patched(text, change.edits, workspace.read) for change in changes))
    classes = (root for root in workspace.variables() if issubclass(type(root.value), type))
    own = [root.path for root in classes if root.value.__module__ == "__main__"]
    return " ".join([*own, *(word for version in versions for word in version.source.split())])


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
