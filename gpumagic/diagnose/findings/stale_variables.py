"""stale-variables: what an earlier run left in a variable is alive until the cell assigns that variable again."""

from collections.abc import Iterator
from typing import NamedTuple

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.record.census import Holding, Storage
from gpumagic.record.report import Severity
from gpumagic.record.trace import BEFORE
from gpumagic.record.units import quoted, size

_NO_OWNERS = ("fresh", "garbage")


class Stale(NamedTuple):
    is_graphs: bool


def stale_variables(evidence: Evidence) -> Iterator[Cause]:
    before = evidence.trace.reassigned
    holdings = [holding for holding in before.holdings if evidence.program.is_assigned_before_use(holding.root)]
    roots = {holding.root for holding in holdings}
    others = (
        holding for holding in evidence.census.holdings if holding.root not in roots and holding.kind not in _NO_OWNERS
    )
    kept = {
        evidence.census.storages[number].identity
        for holding in others
        for number in holding.reach
        if evidence.is_older(number)
    }
    for device in evidence.trace.devices:
        by_root: dict[str, set[Storage]] = {}
        for holding in holdings:
            storages = (before.storages[number] for number in holding.reach)
            if holding.kind == "gradients" and _has_other_owner(evidence, holding, roots):
                continue
            by_root.setdefault(holding.root, set()).update(
                storage for storage in storages if storage.device == device and storage.identity not in kept
            )
        stale = {storage for storages in by_root.values() for storage in storages}
        instant = evidence.critical(device) if stale else None
        older = {block.address for block, _ in instant.blocks if block.born == BEFORE} if instant else set()
        alive = sum(old.size for old in stale if old.address in older)
        held = sum(old.size for old in stale)
        count = held if _left_holes(evidence, device, held - alive) else alive
        whole = evidence.demand if evidence.is_short(device) else evidence.trace.devices[device].peak or 0
        share = thresholds.CULPRIT_SHARE if evidence.is_short(device) else thresholds.STALE_SHARE
        rose = evidence.trace.devices[device].peak != evidence.trace.devices[device].start or evidence.is_short(device)
        if rose and count >= max(thresholds.NOTEWORTHY_BYTES, share * whole):
            sizes = {root: sum(old.size for old in storages) for root, storages in by_root.items()}
            # An optimizer or a loss holds all the weights too, so every one of them has to go.
            names = sorted((root for root in sizes if 50 * sizes[root] >= count), key=lambda root: -sizes[root])
            graphs = _unused_graphs(evidence, [holding for holding in holdings if holding.root in names])
            is_graphs = 2 * sum(old.size for old in graphs & stale) >= count
            yield _cause(evidence, device, names, count, count > alive, is_graphs)


def _unused_graphs(evidence: Evidence, holdings: list[Holding]) -> set[Storage]:
    """Those of several passes, in a cell with no backward pass so far. A rerun would pile them up again."""
    if evidence.activity.backwards:
        return set()
    graphs = (holding.graphs for holding in holdings if holding.graphs and not holding.graphs.ran_backward)
    piled = (graph for graph in graphs if len(graph.uses) > 1)
    return {evidence.trace.reassigned.storages[number] for graphs in piled for number in graphs.storages}


def _has_other_owner(evidence: Evidence, gradients: Holding, roots: set[str]) -> bool:
    """An old trainer leads to the gradients of a model that lives on in another variable."""
    models = (
        holding
        for holding in evidence.trace.reassigned.holdings
        if holding.kind == "model" and holding.root == gradients.root
    )
    weights = {evidence.trace.reassigned.storages[number].identity for holding in models for number in holding.storages}
    others = (holding for holding in evidence.census.holdings if holding.kind == "model" and holding.root not in roots)
    kept = (number for holding in others for number in holding.storages if evidence.is_older(number))
    return any(evidence.census.storages[number].identity in weights for number in kept)


def _left_holes(evidence: Evidence, device: str, released: int) -> bool:
    """Whether much of the room that they left is unused, in pieces that are too small. A little always is."""
    shortage = evidence.shortage
    if shortage is None or shortage.device != device or shortage.reserved is None:
        return False
    holes = min(shortage.reserved - evidence.in_use, released)
    return evidence.shortfall > 0 and holes >= max(evidence.shortfall, thresholds.CULPRIT_SHARE * evidence.demand)


def _cause(evidence: Evidence, device: str, names: list[str], count: int, left_holes: bool, is_graphs: bool) -> Cause:
    who = quoted(names, 5)
    is_one = len(names) == 1
    if left_holes:
        effect = "The new tensors were placed around the old ones, so the memory that those gave back is in pieces."
    else:
        effect = f"That stays alive until the cell has made what replaces {'it' if is_one else 'them'}."
    message = f"{who} still held {size(count)} from an earlier run when the cell began. {effect}"
    if is_graphs:
        message += " Most of it was autograd graphs that no backward pass had used."
    severity: Severity = "problem" if evidence.is_short(device) else "note"
    finding = evidence.finding("stale-variables", severity, message, device=device, holder=names[0], count=count)
    return Cause("stale-variables", finding, paths=tuple(names), details=Stale(is_graphs))
