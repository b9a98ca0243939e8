"""Reports from more than one process."""

import json
from typing import Any

import torch.distributed as dist

from gpumagic.api.report import Report
from gpumagic.display.rank_table import RankTable
from gpumagic.display.shown import Shown
from gpumagic.record.codec import decode
from gpumagic.record.gaps import describe
from gpumagic.record.report import Record


class Ranks(Shown, tuple[Report, ...]):
    """Every rank's report, in rank order. It displays as one table."""

    def _text(self) -> str:
        return RankTable([report._record for report in self]).text()

    def _repr_html_(self) -> str:
        return RankTable([report._record for report in self]).html()


def gather(report: Report, group: Any = None) -> Ranks:
    """A collective: every rank of `group` calls it, and each gets all the reports."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "There is no process group to gather from. Call `torch.distributed.init_process_group` first."
        )
    # A rank with nothing to send still takes part, so that the others hear why instead of waiting.
    mine = json.dumps(report.to_dict()) if isinstance(report, Report) and report._finished else None
    everyone: list[str | None] = [None] * dist.get_world_size(group)
    try:
        dist.all_gather_object(everyone, mine, group)
    except RuntimeError as error:
        raise RuntimeError(
            f"Another rank failed, or did not call `gather` within the group's timeout ({describe(error)})."
        ) from error
    if missing := [str(rank) for rank, text in enumerate(everyone) if text is None]:
        raise ValueError(
            f"Rank {', '.join(missing)} passed no finished report. Call `gather` after the measured block."
        )
    return Ranks(Report._of(decode(Record, json.loads(text))) for text in everyone if text)
