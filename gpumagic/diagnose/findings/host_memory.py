"""Host memory outside tensors: host-retained for a holder that grew, and host-growth for a rise that none explains."""

from collections.abc import Iterator
from typing import NamedTuple

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence, Growth
from gpumagic.diagnose.growth import rising_holders
from gpumagic.diagnose.stores import filled_at
from gpumagic.record.census import FIGURES, OUTSIDE_TENSORS, Held
from gpumagic.record.report import HOST
from gpumagic.record.trace import Site
from gpumagic.record.units import listing, size


class HostGrowth(NamedTuple):
    is_back: bool


def host_growth(evidence: Evidence) -> int | None:
    """How far the process's own memory rose outside tensors, if that is more than imports and CUDA explain."""
    trace = evidence.trace
    figures = trace.devices.get(HOST)
    if figures is None or figures.rss is None or figures.peak is None or figures.start is None:
        return None
    tensors = figures.peak - figures.start
    growth = figures.rss.peak - figures.rss.start - trace.host.mapped - tensors
    events = sum(len(figures.detail.events) for figures in trace.devices.values() if figures.detail)
    usual = thresholds.BYTES_PER_MODULE * trace.host.new_modules + thresholds.BYTES_PER_EVENT * events
    usual += thresholds.CUDA_HOST_BYTES * trace.host.started_cuda
    named = sum(held.bytes for held, _ in _growing(evidence))
    is_much = growth - usual >= thresholds.UNNAMED_HOST_BYTES or min(growth, named) >= thresholds.HOST_BYTES
    return growth if is_much and growth >= tensors else None


def host_memory(evidence: Evidence) -> Iterator[Cause]:
    growing = _growing(evidence)
    for held, growth in growing:
        holding = held.holding
        site = _site_of(evidence, holding.path)
        added = f", {'made' if holding.path == FIGURES else 'added'} on {evidence.place(site)}" if site else ""
        message = f"`{holding.path}` has piled up {holding.contents} with {size(held.bytes)} of host memory{added}."
        if holding.path == FIGURES:
            message = f"pyplot keeps {holding.contents} open, with about {size(held.bytes)} of host memory{added}."
        finding = evidence.finding(
            "host-retained",
            evidence.severity_on_the_host(held.bytes),
            message,
            device=HOST,
            site=site,
            holder=holding.path,
            count=held.bytes,
            growth=growth,
        )
        yield Cause("host-retained", finding, site, holding)
    if (rise := host_growth(evidence)) and 2 * sum(held.bytes for held, _ in growing) < rise:
        yield _unnamed(evidence, rise)


def _growing(evidence: Evidence) -> list[tuple[Held, Growth | None]]:
    found = {
        grown.held.holding.path: (grown.held, evidence.growth_of(grown))
        for grown in evidence.grown_outside_tensors
        if not evidence.was_building_data(grown.loop.readings[-1].time) or evidence.ran_out(HOST)
    }
    readings = evidence.trace.host.readings
    final = {held.holding.path: held for held in evidence.census.outside_tensors}
    for rising in rising_holders(readings):
        path, rate = rising.held.holding.path, round(rising.rise / rising.seconds)
        if rising.device == OUTSIDE_TENSORS and not evidence.was_building_data(readings[-1].time):
            held = max(rising.held, final.get(path, rising.held), key=lambda one: one.bytes)
            if path not in found or 1.5 * found[path][0].bytes < held.bytes:  # A long loop is followed only at first.
                found[path] = (held, Growth(None, None, f" It grew by {size(rate)} a second."))
    figures = [seen for reading in readings if (seen := (reading.held or {}).get((FIGURES, OUTSIDE_TENSORS)))]
    if FIGURES in final:
        figures.append(final[FIGURES])
    if figures and figures[-1].holding.items > figures[0].holding.items:
        found[FIGURES] = (figures[-1], found.get(FIGURES, (None, None))[1])
    return [pair for pair in found.values() if _is_worth_saying(pair[0])]


def _is_worth_saying(held: Held) -> bool:
    if held.holding.path == FIGURES:
        return held.holding.items >= thresholds.MANY_FIGURES
    return held.bytes >= thresholds.NOTEWORTHY_BYTES and held.holding.most_items is None


def _site_of(evidence: Evidence, path: str) -> Site | None:
    if (statement := filled_at(evidence.program.simple, path)) is None:
        return None
    source = statement.source
    return Site(source.line if statement.in_cell else None, source.file, source.line)


def _unnamed(evidence: Evidence, rise: int) -> Cause:
    site, resident = evidence.trace.host.site, evidence.trace.devices[HOST].rss
    large = [held for held in evidence.census.outside_tensors if 10 * held.bytes >= rise]
    used = [held for held in large if evidence.program.mentions(held.holding.root)][:3]
    is_back = resident is not None and 2 * (resident.peak - resident.end) >= rise
    where = f", mostly during {evidence.place(site)}" if site else ""
    held = [f"`{held.holding.path}` holds {size(held.bytes)} in {held.holding.contents}" for held in used]
    sentences = [
        f"Host memory outside tensors rose by {size(rise)}{where}.",
        "Most of that was released again." if is_back else "",
        f"At the end, {listing(held)}." if held else "",
    ]
    message = " ".join(filter(None, sentences))
    finding = evidence.finding(
        "host-growth", evidence.severity_on_the_host(rise), message, device=HOST, site=site, count=rise
    )
    paths = tuple(held.holding.path for held in used)
    return Cause("host-growth", finding, site, paths=paths, details=HostGrowth(is_back))
