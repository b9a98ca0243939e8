"""What the command line prints."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from gpumagic.api.report import Report
from gpumagic.display.killed_run import killed_run
from gpumagic.display.rank_table import RankTable
from gpumagic.display.text import joined
from gpumagic.fixes.diffs import diffs_for
from gpumagic.record.gaps import faults_ignored
from gpumagic.record.progress import Progress

_DIFFS = "These edits carry out the fixes above. They are not checked. `gpumagic fix` prints a diff that is."


def write(text: str, stream: TextIO | None = None, flush_first: bool = True) -> None:
    """To the real stderr, which the script may have replaced or closed."""
    if flush_first:
        for output in (sys.stdout, sys.stderr):
            with suppress(Exception):
                output.flush()
    if stream := stream or sys.__stderr__:
        with suppress(OSError, ValueError):
            encoding = stream.encoding or "utf-8"
            stream.write(text.encode(encoding, "replace").decode(encoding) + "\n")
            stream.flush()


def of_report(report: Report, is_fresh: bool) -> str:
    return "\n\n".join([repr(report), *_diffs(report, is_fresh)])


def of_ranks(reports: Sequence[Report]) -> str:
    chief = max(reports, key=lambda report: sum(bool(one.changes) for one in report.findings))
    return "\n\n".join([RankTable([report._record for report in reports]).text(), *_diffs(chief, False)])


def of_kill(progress: Progress) -> str:
    return repr(killed_run(progress))


def _diffs(report: Report, is_fresh: bool) -> list[str]:
    """A saved report has the text of its script, but other files may have changed since."""
    with faults_ignored():
        if diffs := diffs_for(report._record, report._trace.sources if is_fresh and report._trace else {}):
            return [joined([[_DIFFS], diffs])]
    return []
