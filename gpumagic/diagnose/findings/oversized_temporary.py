"""oversized-temporary: one line builds several full-size intermediates."""

from collections.abc import Iterator

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.module_loads import blocks_wanted
from gpumagic.record.report import Severity
from gpumagic.record.trace import NO_MODULE, Block, Site, TorchAction
from gpumagic.record.units import as_opening, size

_HANDLING: tuple[TorchAction, ...] = ("builds", "moves", "loads", "copies", "restores")


def oversized_temporary(evidence: Evidence) -> Iterator[Cause]:
    highest = max((history.peak for history in evidence.histories.values()), default=0)
    for device in evidence.histories:
        instant, failed = evidence.critical(device), evidence.ran_out(device)
        if instant is None:
            continue
        site = evidence.shortage.site if evidence.shortage and failed else instant.site
        if site is None or site.file is None or not _computes(evidence, site):
            continue
        wanted = blocks_wanted(evidence, device, instant)
        began = max((time for time in evidence.activity.epochs if time <= instant.time), default=0)
        made = [(block, category) for block, category in wanted if _is_made_at(block, site) and block.born >= began]
        largest = max((block.size for block, _ in made), default=0)
        full_size = [(block, category) for block, category in made if 8 * block.size >= largest]
        passing = sum(block.size for block, category in full_size if category == "temporaries")
        total = sum(block.size for block, _ in wanted)
        is_noteworthy = failed or passing >= thresholds.NOTEWORTHY_BYTES
        is_large = is_noteworthy and passing >= thresholds.TEMPORARY_SHARE * total
        matters = evidence.is_short(device) or passing >= thresholds.CULPRIT_SHARE * highest
        if 2 <= len(full_size) <= thresholds.MOST_INTERMEDIATES and is_large and matters:
            place = evidence.place(site)
            message = (
                f"{as_opening(place)} {'needs' if failed else 'holds'} {len(full_size)} tensors of up to "
                f"{size(largest)} at once. Intermediates are {size(passing)} of the {size(total)} "
                f"{'needed' if failed else 'at the fullest moment'}."
            )
            severity: Severity = "problem" if evidence.is_short(device) else "note"
            finding = evidence.finding(
                "oversized-temporary", severity, message, device=device, site=site, count=passing
            )
            yield Cause("oversized-temporary", finding, site)


def _is_made_at(block: Block, site: Site) -> bool:
    if block.site is None or block.label:
        return False
    return block.site.source_line == site.source_line and block.site.module == site.module


def _computes(evidence: Evidence, site: Site) -> bool:
    """Building, loading or moving a model makes short-lived tensors too, and so do a library's own layers."""
    activity = evidence.activity
    handling = activity.sites_where(*_HANDLING)
    if any(where.source_line == site.source_line or where.line == site.line for where in handling):
        return False
    if site.phase != "forward":
        return site.phase is None
    # The line that called a library's layer also runs outside that layer. A line of the user's own `forward` does not.
    callers = (activity.modules[site.module].parent, NO_MODULE)
    return not any(other.source_line == site.source_line and other.module in callers for other in activity.sites)
