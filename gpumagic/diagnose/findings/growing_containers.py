"""tensors-retained: detached tensors pile up in a container, or views pin large storages."""

from collections.abc import Iterator

from gpumagic.diagnose import keeping, thresholds
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.program import as_receiver
from gpumagic.record.census import Holding
from gpumagic.record.report import HOST, Finding
from gpumagic.record.trace import BEFORE
from gpumagic.record.units import plural, size


def pinned_views(evidence: Evidence) -> Iterator[Finding]:
    for holding in evidence.census.holdings:
        if holding.kind not in ("tensor", "container"):
            continue
        least = (
            thresholds.LEFTOVER_BYTES
            if len(holding.storages) >= thresholds.FEWEST_ENTRIES
            else thresholds.LONE_VIEW_BYTES
        )
        if evidence.main_device(holding.storages)[1] < max(least, thresholds.VIEW_RATIO * holding.shown_bytes):
            continue
        pinned = evidence.freed_by([holding]) & holding.storages
        count = evidence.main_device(pinned)[1]
        if count < max(least, thresholds.VIEW_RATIO * holding.shown_bytes):
            continue
        site, keeper = evidence.origin(pinned), keeping.find_keeper(evidence.program, holding)
        views = "is a view" if holding.kind == "tensor" else f"has {plural(holding.tensors, 'view')}"
        message = (
            f"`{holding.path}` {views} of only {size(holding.shown_bytes)}, but a view keeps all of the tensor that it "
            f"was cut from: {size(count)}{evidence.made_on(site)}."
        )
        if keeper and (code := keeping.with_method(keeper, holding, "clone()", ())):
            fix = f"Replace {keeper.statement.place()} with `{code}`."
        elif holding.kind == "tensor":
            fix = f"Copy the part that you need: `{holding.path} = {holding.path}.clone()`."
        else:
            fix = f"Call `.clone()` on each slice before it goes into `{holding.path}`."
        yield _finding(evidence, holding, pinned, message, fix, count - holding.shown_bytes)


def piles(evidence: Evidence) -> Iterator[Finding]:
    for holding in evidence.census.holdings:
        if not _may_pile(evidence, holding):
            continue
        freed = evidence.freed_by([holding])
        device, count = evidence.main_device(freed)
        if count < thresholds.LEFTOVER_BYTES or not _piled_up(evidence, holding, freed):
            continue
        if keeping.is_capped(evidence.program, holding) and evidence.severity(device, count) == "note":
            continue
        site = evidence.origin(freed)
        contents = (
            plural(holding.tensors, "tensor")
            if holding.kind == "optimizer"
            else plural(holding.items, "entry", "entries")
        )
        message = f"`{holding.path}` has piled up {contents} with {size(count)}{evidence.made_on(site)}."
        yield _finding(evidence, holding, freed, message, _fix(evidence, holding, device), count)


def growing_tensors(evidence: Evidence) -> Iterator[Finding]:
    """`results = torch.cat([results, more])` in a loop."""
    for holding in (each for each in evidence.census.holdings if each.kind in ("tensor", "fresh")):
        count = evidence.main_device(freed := evidence.freed_by([holding]))[1]
        if count < thresholds.NOTEWORTHY_BYTES or holding.tensors > 1 or not evidence.made_here(freed):
            continue
        if found := keeping.concatenation(evidence.program, holding):
            statement, pieces = found
            message = f"`{holding.path}` has grown to {size(count)}, and {statement.place()} needs room for it twice."
            fix = "Append the pieces to a list, and call `torch.cat` once after the loop."
            if evidence.main_device(freed)[0] != HOST:
                code = statement.rewritten({each: f"{as_receiver(statement, each)}.cpu()" for each in pieces})
                fix = f"Replace {statement.place()} with `{code}`, which gathers it on the host."
            yield _finding(evidence, holding, freed, message, fix, count)


def _may_pile(evidence: Evidence, holding: Holding) -> bool:
    if holding.kind == "optimizer":  # No optimizer keeps this many tensors per parameter on purpose, except LBFGS.
        return (
            holding.tensors >= max(8, (evidence.steps.count or 0) // 2) * holding.items and holding.type_name != "LBFGS"
        )
    if holding.most_items is not None or (holding.weights_of and holding.tensors <= holding.items):
        return False
    fewest = 2 if holding.kind == "cache" else thresholds.FEWEST_ENTRIES
    return holding.kind in ("container", "hooks", "cache") and holding.items >= fewest


def _piled_up(evidence: Evidence, holding: Holding, storages: set[int]) -> bool:
    """A container that was filled at one go, or anew in each step, is not a pile."""
    new = evidence.made_here(storages)
    if holding.kind == "hooks":  # Every hook fires on every call, so what they hold is all from the last.
        return True
    if len(new) < 2 or keeping.is_reset_each_step(evidence.program, holding):
        return False
    blocks = [block for block in map(evidence.block_of, new) if block and block.born != BEFORE]
    steps = {evidence.steps.at(block.born) for block in blocks}
    was_all_seen = evidence.trace.detail_ended is None and len(blocks) == len(new)
    if len(steps) >= (thresholds.FEWEST_ENTRIES if was_all_seen else 2) or holding.kind == "cache":
        return True
    keeper = keeping.find_keeper(evidence.program, holding)
    if keeper is None or (keeper.statement.in_cell and not keeper.statement.loops):
        return False
    if _was_as_large_before(evidence, keeper, new):
        return False
    return steps == {None} or (not was_all_seen and len(blocks) < len(new) // 2) or evidence.shortage is not None


def _was_as_large_before(evidence: Evidence, keeper: keeping.Keeper, storages: set[int]) -> bool:
    """Entries that are replaced again and again, like a moving average's, had their full size in the window."""
    device, count = evidence.main_device(storages)
    if evidence.trace.detail_ended is None or device not in evidence.histories:
        return False
    alive = evidence.histories[device].survivors.values()
    return 1.5 * sum(block.size for block in alive if block.site and block.site[1:3] == keeper.site[1:3]) >= count


def _fix(evidence: Evidence, holding: Holding, device: str) -> str:
    name = holding.path
    if holding.kind == "cache":
        return f"Run `{name}.cache_clear()`, and do not cache calls that take or return models or tensors."
    if holding.kind == "hooks":
        return "Register each hook once, or call `.remove()` on the handle that registering it returns."
    keeper = keeping.find_keeper(evidence.program, holding)
    shorter = f"keep only what you need of each entry, or empty `{name}` after use."
    if device != HOST and keeper and (code := keeping.with_method(keeper, holding, "cpu()", ())):
        return f"Replace {keeper.statement.place()} with `{code}`. Or {shorter}"
    return f"If you do not need them all, {shorter}"


def _finding(evidence: Evidence, holding: Holding, storages: set[int], message: str, fix: str, count: int) -> Finding:
    device = evidence.main_device(storages)[0]
    new = evidence.bytes_by_device(evidence.made_here(storages))[device]
    is_steady = holding.kind != "tensor" and 2 * max(holding.items, holding.tensors) >= (evidence.steps.count or 0)
    return evidence.finding(
        "tensors-retained",
        evidence.severity(device, count),
        message,
        fix,
        device=device,
        site=evidence.origin(storages),
        holder=holding.path,
        count=count,
        growth=evidence.growth(device, new, evidence.steps.count) if is_steady else None,
    )
