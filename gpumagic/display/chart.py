"""The geometry of a timeline. Positions are percentages of the plot, so that it can be any width."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from gpumagic.display.outline import Focus
from gpumagic.record.report import CATEGORIES, Point, Sample
from gpumagic.record.units import size

_DETAIL_WIDTH = 66
_HEADROOM = 1.16
_LABEL_WIDTH = 16


@dataclass
class Chart:
    top: float
    areas: list[tuple[str, str]] = field(default_factory=list)
    """Colour and path."""
    line: str = ""
    steps: list[tuple[float, str]] = field(default_factory=list)
    marker: tuple[float, float, str] | None = None
    levels: list[tuple[float, str]] = field(default_factory=list)

    def y(self, count: float) -> float:
        return round(100 - 100 * count / self.top, 1)


def chart_of(focus: Focus) -> Chart | None:
    device = focus.device
    detail, later = device.timeline.detail, device.timeline.later
    highest = max([device.peak or 0, *(sum(point.parts) for point in detail), *(sample.bytes for sample in later)])
    if len(detail) + len(later) < 3 or not highest or device.peak == device.start == device.end:
        return None
    if len(later) <= 1 and device.at_peak is not None:
        later = ()
    chart = Chart(highest * _HEADROOM)
    width = (_DETAIL_WIDTH if later else 100) if detail else 0
    if detail:
        _stack(chart, detail, width)
    if later:
        _counters(chart, later, width)
    chart.levels = [(chart.y(highest * share), size(highest * share)) for share in (1, 0.5)] + [(100, "0")]
    totals = [sum(point.parts) for point in detail]
    if device.at_peak and totals:
        chart.marker = (width * (totals.index(max(totals)) + 0.5) / len(totals), chart.y(highest), f"peak {focus.peak}")
    elif highs := [index for index, sample in enumerate(later) if sample.high == device.peak]:
        chart.marker = (width + (100 - width) * (highs[0] + 0.5) / len(later), chart.y(highest), f"peak {focus.peak}")
    return chart


def _stack(chart: Chart, points: Sequence[Point], width: float) -> None:
    sums = [list(accumulate(point.parts)) for point in points]
    for column in reversed(range(len(CATEGORIES))):  # Each lower layer is painted over the one above it.
        if any(point.parts[column] for point in points):
            chart.areas.append(
                (CATEGORIES[column], _stairs([chart.y(row[column]) for row in sums], 0, width) + "V100H0Z")
            )
    previous = None
    for index, point in enumerate(points):
        x = width * index / len(points)
        has_room = (not chart.steps or x - chart.steps[-1][0] >= _LABEL_WIDTH) and x <= width - _LABEL_WIDTH / 2
        if point.step != previous and has_room:
            chart.steps.append((round(x, 1), f"step {point.step:,}" if point.step else "after"))
        previous = point.step


def _counters(chart: Chart, samples: Sequence[Sample], left: float) -> None:
    highs = [chart.y(max(sample.high or 0, sample.bytes)) for sample in samples]
    levels = _stairs([chart.y(sample.bytes) for sample in samples], left, 100)
    chart.areas += [("high", f"{_stairs(highs, left, 100)}V100H{left}Z"), ("level", f"{levels}V100H{left}Z")]
    chart.line = levels
    last = samples[-1].step
    chart.steps.append((left, f"to step {last:,}" if last else "later"))


def _stairs(heights: Sequence[float], left: float, right: float) -> str:
    path = [f"M{left} {heights[0]}"]
    for index in range(1, len(heights)):
        if heights[index] != heights[index - 1]:
            path.append(f"H{left + (right - left) * index / len(heights):.2f}V{heights[index]}")
    return f"{''.join(path)}H{right}"
