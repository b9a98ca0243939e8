"""Every rank's report as one table."""

from collections.abc import Sequence

from gpumagic.display import html, text
from gpumagic.display.outline import Focus, Outline
from gpumagic.record.report import CATEGORIES, Finding, Record
from gpumagic.record.units import listing, size


class RankTable:
    def __init__(self, records: Sequence[Record]) -> None:
        self.rows: list[tuple[int, Focus]] = [
            (rank, main) for rank, record in enumerate(records) if (main := Outline(record).main)
        ]
        self.highest = max((focus.device.peak or 0 for _, focus in self.rows), default=0)
        alike: dict[tuple[str, str | None], list[tuple[int, Finding]]] = {}
        for rank, record in enumerate(records):
            for finding in record.findings:
                alike.setdefault((finding.code, finding.holder), []).append((rank, finding))
        worst = [
            (
                _ranks([rank for rank, _ in group]),
                max(
                    (finding for _, finding in group),
                    key=lambda finding: (finding.severity == "problem", finding.bytes or 0),
                ),
            )
            for group in alike.values()
        ]
        self.findings = sorted(worst, key=lambda pair: pair[1].severity != "problem")
        self._failed = [rank for rank, record in enumerate(records) if record.failure]

    @property
    def verdict(self) -> str:
        if not self.rows:
            return "Nothing could be measured on any rank"
        rank, focus = max(self.rows, key=lambda row: (row[0] in self._failed, row[1].device.peak or 0))
        state = "ran out of memory" if rank in self._failed else "is the fullest"
        return (
            f"Rank {rank} of {len(self.rows)} {state}, with a peak of {focus.peak} on {focus.name}{self._cause(focus)}"
        )

    def _cause(self, fullest: Focus) -> str:
        """What it has more of than the emptiest rank, or else what it has most of."""
        emptiest = min((focus for _, focus in self.rows), key=lambda focus: focus.device.peak or 0)
        if fullest.moment is None:
            return ""
        is_uneven = emptiest.moment is not None and fullest.moment.bytes > 1.05 * emptiest.moment.bytes
        floor = dict(emptiest.moment.parts.items()) if is_uneven and emptiest.moment else {}
        count, category = max((count - floor.get(name, 0), name) for name, count in fullest.moment.parts.items())
        return f": {size(count)} {'more in' if is_uneven else 'is'} {category}"

    def text(self) -> str:
        rows = [("rank", "device", "peak", *CATEGORIES)]
        for rank, focus in self.rows:
            if focus.moment:
                parts = [size(count) for _, count in focus.moment.parts.items()]
            else:
                parts = ["unknown"] * len(CATEGORIES)
            rows.append((str(rank), focus.name, focus.peak, *parts))
        findings = ([f"{ranks}:", *text.finding_lines(finding)] for ranks, finding in self.findings)
        return text.joined([[self.verdict], text.table(rows), *findings])

    def html(self) -> str:
        return html.render("ranks.html", table=self, categories=CATEGORIES)


def _ranks(ranks: list[int]) -> str:
    ranks = sorted(set(ranks))
    return f"{'Ranks' if len(ranks) > 1 else 'Rank'} {listing(list(map(str, ranks)), 8)}"
