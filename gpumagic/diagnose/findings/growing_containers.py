"""tensors-retained: a holder was seen to grow from round to round, or views pin large storages."""

from collections.abc import Iterator

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.growth import Grown
from gpumagic.record.census import Holding
from gpumagic.record.units import plural, size


def pinned_views(evidence: Evidence) -> Iterator[Cause]:
    for holding in evidence.census.holdings:
        if holding.kind not in ("tensor", "container"):
            continue
        is_many = len(holding.storages) >= thresholds.FEWEST_ENTRIES
        least = thresholds.LEFTOVER_BYTES if is_many else thresholds.LONE_VIEW_BYTES
        least = max(least, thresholds.VIEW_RATIO * holding.shown_bytes)
        if evidence.main_device(holding.storages)[1] < least:
            continue
        device, count = evidence.main_device(pinned := evidence.freed_by([holding]) & holding.storages)
        if count >= least:
            views = "is a view" if holding.kind == "tensor" else f"has {plural(holding.tensors, 'view')}"
            message = (
                f"`{holding.path}` {views} of only {size(holding.shown_bytes)}, but a view keeps all of the tensor "
                f"that it was cut from: {size(count)}{evidence.made_on(evidence.origin(pinned))}."
            )
            grown = evidence.grown_at(holding.path)
            yield _cause(evidence, "views", holding, device, count - holding.shown_bytes, message, grown)


def growing_holders(evidence: Evidence) -> Iterator[Cause]:
    for grown in evidence.grown:
        final = evidence.holding_at(grown.held.holding.path) if not grown.is_gone else None
        holding, device = final or grown.held.holding, grown.device
        count = evidence.bytes_by_device(evidence.freed_by([final]))[device] if final else grown.held.bytes
        is_graph = 2 * grown.held.graph_bytes > grown.held.bytes
        if not _is_worth_saying(evidence, grown, holding, count) or (is_graph and not _spans_steps(grown)):
            continue
        made = evidence.made_on(evidence.origin(final.storages)) if final else ""
        if is_graph:
            kind, what = "graphs", f"kept autograd graphs with {size(count)}"
        elif holding.tensors == 1:
            kind = "joined"
            what = f"has grown to {size(count)}{made}. To make it longer, there must be room for it twice"
        else:
            is_counted = holding.kind in ("optimizer", "fresh", "cache") or holding.items < 2
            entries = plural(holding.tensors, "tensor") if is_counted else plural(holding.items, "entry", "entries")
            kind, what = "pile", f"has piled up {entries} with {size(count)}{made}"
        yield _cause(evidence, kind, holding, device, count, f"`{holding.path}` {what}.", grown)


def repeated_hooks(evidence: Evidence) -> Iterator[Cause]:
    """Every hook fires on every call, so it does not matter in which cell they were added."""
    for holding in evidence.census.holdings:
        if holding.kind == "hooks" and holding.items >= thresholds.FEWEST_ENTRIES:
            device, count = evidence.main_device(evidence.freed_by([holding]))
            if count >= thresholds.LEFTOVER_BYTES:
                message = f"`{holding.path}` has {plural(holding.items, 'hook')}, which keep {size(count)}."
                yield _cause(evidence, "pile", holding, device, count, message, None)


def _spans_steps(grown: Grown) -> bool:
    """Within one step, graphs pile up until backward uses them. Other rules know about those that it never does."""
    return grown.is_gone and grown.loop.boundary.kind == "step"


def _is_worth_saying(evidence: Evidence, grown: Grown, holding: Holding, count: int) -> bool:
    if holding.kind in ("model", "gradients") or holding.type_name == "LBFGS":
        return False
    if count < (thresholds.LEFTOVER_BYTES if holding.tensors > 1 else thresholds.NOTEWORTHY_BYTES):
        return False
    if evidence.severity(grown.device, count) == "problem" or holding.kind == "cache":
        return True
    figures = evidence.trace.devices.get(grown.device)
    rise = (figures.peak or 0) - (figures.start or 0) if figures else 0
    if holding.most_items is not None or (grown.is_gone and count < max(thresholds.NOTEWORTHY_BYTES, rise / 2)):
        return False
    return grown.loop.boundary.kind != "loop" or not evidence.was_building_data(grown.loop.readings[-1].time)


def _cause(
    evidence: Evidence, kind: str, holding: Holding, device: str, count: int, message: str, grown: Grown | None
) -> Cause:
    site = evidence.origin(holding.storages) or (grown.loop.boundary.site if grown else None)
    finding = evidence.finding(
        "graph-retained" if kind == "graphs" else "tensors-retained",
        "problem" if kind == "graphs" else evidence.severity(device, count),
        message,
        device=device,
        site=site,
        holder=holding.path,
        count=count,
        growth=evidence.growth_of(grown) if grown else None,
    )
    return Cause(kind, finding, site, holding)
