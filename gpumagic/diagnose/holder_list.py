"""The list of who holds what. Each storage is listed once, so the list adds up to what is allocated."""

from collections import Counter, defaultdict

from gpumagic.diagnose import thresholds
from gpumagic.record.census import FAILED_FRAMES, UNREACHABLE, Census, Holding, owners
from gpumagic.record.report import HOST, Holder
from gpumagic.record.units import plural

_SAVED_BY_THE_FAILED_CALL = "(saved for backward by the failed call)"
_WHAT = {
    "garbage": "waiting for the garbage collector",
    "output": "values that cells displayed",
    "script": "the variables of a script that `%run` ran",
    "traceback": "the variables of an earlier error's frames",
}


def list_holders(census: Census) -> tuple[Holder, ...]:
    owner_of = owners(census)
    sizes: defaultdict[tuple[int, str], list[int]] = defaultdict(lambda: [0, 0])
    for storage, (holding, through_graph) in owner_of.items():
        entry = sizes[id(holding), census.storages[storage].device]
        entry[0] += census.storages[storage].size
        entry[1] += census.storages[storage].size * through_graph
    sharers = _sharers(census, owner_of)
    by_id = {id(holding): holding for holding in census.holdings}
    holders = [
        Holder(
            path=_SAVED_BY_THE_FAILED_CALL if holding.path == FAILED_FRAMES and 2 * graph > count else holding.path,
            device=device,
            bytes=count,
            graph_bytes=graph if _is_complete(holding) else None,
            what=_describe(census, holding, device),
            shared_with=sharers[key],
        )
        for (key, device), (count, graph) in sizes.items()
        for holding in [by_id[key]]
    ]
    return _shortened(sorted(holders, key=lambda holder: (-holder.bytes, holder.path)))


def list_host_holders(census: Census) -> tuple[Holder, ...]:
    """Of the memory outside tensors."""
    found = census.outside_tensors
    return _shortened([Holder(held.holding.path, HOST, held.bytes, 0, held.holding.contents) for held in found])


def _is_complete(holding: Holding) -> bool:
    return holding.graphs is None or holding.graphs.complete


def _sharers(census: Census, owner_of: dict[int, tuple[Holding, bool]]) -> defaultdict[int, tuple[str, ...]]:
    """Other variables that hold at least half of what is listed under a holding."""
    owned: Counter[int] = Counter()
    shared: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for holding in census.holdings:
        for storage in holding.reach:
            owner, size = owner_of[storage][0], census.storages[storage].size
            if owner is holding:
                owned[id(owner)] += size
                for path in census.also_held.get(storage, ()):
                    shared[id(owner)][path] += size
            elif (
                holding.path not in (FAILED_FRAMES, UNREACHABLE)
                and owner.root != holding.root
                and (storage in holding.storages or census.storages[storage].role is None)
            ):
                shared[id(owner)][holding.path] += size
    found: defaultdict[int, tuple[str, ...]] = defaultdict(tuple)
    for holding in census.holdings:
        much = [path for path, size in shared[id(holding)].most_common() if 2 * size >= owned[id(holding)]]
        found[id(holding)] = tuple(dict.fromkeys([*sorted(holding.aliases), *much]))[:5]
    return found


def _describe(census: Census, holding: Holding, device: str) -> str:
    if holding.kind == "unreachable":
        roles = {
            storage.role for storage in map(census.storages.__getitem__, holding.storages) if storage.device == device
        }
        kinds = (["cuBLAS workspaces"] if "other" in roles else []) + (
            ["tensors that only C++ or a library holds"] if roles != {"other"} else []
        )
        return ", and ".join(kinds)
    if holding.kind in _WHAT:
        return _WHAT[holding.kind]
    if holding.kind == "gradients":
        return plural(holding.tensors, "gradient")
    if holding.kind == "tensor" or (holding.kind == "fresh" and holding.tensors == 1):
        return "tensor with a graph" if holding.attached else "tensor"
    graphs = f", {holding.attached:,} with a graph" if holding.attached else ""
    return f"{holding.type_name}: {plural(holding.tensors, 'tensor')}{graphs}"


def _shortened(holders: list[Holder]) -> tuple[Holder, ...]:
    kept: list[Holder] = []
    rest: defaultdict[str, list[Holder]] = defaultdict(list)
    listed: Counter[str] = Counter()
    for holder in holders:
        listed[holder.device] += 1
        (kept if listed[holder.device] <= thresholds.MOST_HOLDERS else rest[holder.device]).append(holder)
    for device, small in rest.items():
        total = sum(holder.bytes for holder in small)
        graphs = sum(holder.graph_bytes or 0 for holder in small)
        kept.append(Holder(f"({len(small):,} smaller holders)", device, total, graphs))
    return tuple(sorted(kept, key=lambda holder: -holder.bytes))
