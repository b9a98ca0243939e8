"""oversized-temporary: one line builds several full-size intermediates."""

import ast
from collections.abc import Iterator

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.findings.dominance import blocks_wanted
from gpumagic.diagnose.history import Instant
from gpumagic.diagnose.in_place import in_place_form
from gpumagic.record.report import Finding, Severity
from gpumagic.record.trace import Block, Site
from gpumagic.record.units import size

_CHUNKED = "`gpumagic.chunked` (`apply_`, `add_`, `cdist`, `nearest`) works through such tensors in pieces."


def oversized_temporary(evidence: Evidence) -> Iterator[Finding]:
    for device in evidence.histories:
        instant = evidence.critical(device)
        if instant is None:
            continue
        site = evidence.shortage.site if evidence.shortage and evidence.ran_out(device) else instant.site
        if site is None or site.file is None or site.phase in ("backward", "optimizer"):
            continue
        wanted = blocks_wanted(evidence, device, instant)
        made = [(block, category) for block, category in wanted if _is_from_this_run(evidence, block, site, instant)]
        largest = max((block.size for block, _ in made), default=0)
        full_size = [(block, category) for block, category in made if 8 * block.size >= largest]
        passing = sum(block.size for block, category in full_size if category == "temporaries")
        total = sum(block.size for block, _ in wanted)
        is_large = passing >= thresholds.NOTEWORTHY_BYTES or evidence.ran_out(device)
        if len(full_size) >= 2 and is_large and passing >= thresholds.TEMPORARY_SHARE * total:
            yield _finding(evidence, device, site, [block for block, _ in full_size], passing, total)


def _is_from_this_run(evidence: Evidence, block: Block, site: Site, instant: Instant) -> bool:
    """Made by this line, in this module call. What the layers of a model make is theirs, not the calling line's."""
    if block.site is None or block.site[1:4] != site[1:4] or block.label:
        return False
    statement = evidence.program.at(site.file, site.file_line)
    began = max((time for time in evidence.trace.activity.epochs if time <= instant.time), default=0)
    return block.born >= began and statement is not None and (site.phase is None or _is_users_forward(evidence, site))


def _is_users_forward(evidence: Evidence, site: Site) -> bool:
    statement = evidence.program.at(site.file, site.file_line)
    kind = evidence.trace.activity.modules[site.module].kind
    return statement is not None and any(
        isinstance(parent, ast.ClassDef) and parent.name == kind for parent in statement.parents
    )


def _finding(evidence: Evidence, device: str, site: Site, blocks: list[Block], passing: int, total: int) -> Finding:
    failed = evidence.ran_out(device)
    largest, place = max(block.size for block in blocks), evidence.place(site)
    message = (
        f"{place[0].upper()}{place[1:]} {'needs' if failed else 'holds'} {len(blocks)} tensors of up to "
        f"{size(largest)} at once. Intermediates are {size(passing)} of the {size(total)} "
        f"{'needed' if failed else 'at the fullest moment'}."
    )
    fix = f"Work in place (`mul_`, `add_`), or on a slice at a time. {_CHUNKED}"
    statement = evidence.program.at(site.file, site.file_line)
    # In-place operations can overwrite what autograd has saved.
    has_graph = bool(evidence.trace.activity.backwards) or any(call.with_grad for call in evidence.trace.activity.calls)
    if statement and not has_graph and (code := in_place_form(statement, _tensor_names(evidence))):
        fix = f"Replace {statement.place()} with `{code}`. If that is not enough, {_CHUNKED}"
    severity: Severity = "problem" if failed else "note"
    return evidence.finding("oversized-temporary", severity, message, fix, device=device, site=site, count=passing)


def _tensor_names(evidence: Evidence) -> dict[str, int]:
    """Variables that are floating-point tensors without a graph, and their sizes."""
    holdings = evidence.census.holdings
    return {each.path: each.shown_bytes for each in holdings if each.kind == "tensor" and each.is_plain_float}
