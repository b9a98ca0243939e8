"""Who holds tensor memory now."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from gpumagic.internals import collector, cuda, distributed, modules, other_threads, saved, tensors
from gpumagic.record.census import FREEZE_NOTE, GARBAGE, UNREACHABLE, Census, Holding, Optimizer, Storage, Weights
from gpumagic.record.report import HOST
from gpumagic.record.units import KiB, MiB
from gpumagic.retention import heap, outside_tensors
from gpumagic.retention.autograd_graphs import MOST_NODES
from gpumagic.retention.holdings import StorageTable, also_held, draft, drafts_of, with_graphs
from gpumagic.retention.overlaps import counted_once
from gpumagic.retention.roots import Root
from gpumagic.retention.walk import MOST_OBJECTS, Walk

_WORTH_A_SEARCH = 16 * KiB
_MOST_WORKSPACES = 3
_QUICK_OBJECTS = 80_000


def take_census(
    roots: Sequence[Root],
    blocks: dict[str, dict[int, int]],
    host_total: int | None = None,
    optimized: Collection[int] = (),
    limit: int = MOST_OBJECTS,
    once_frozen: Collection[int] = (),
    with_host: bool = False,
) -> Census:
    """`blocks` are the GPUs' allocated blocks, and `host_total` the CPU's bytes where a measurement knows them.

    `optimized` has the ids of the parameters of optimizers that may be gone by now, and `once_frozen` those of
    parameters that were frozen when the cell began or an optimizer was made. `with_host` adds the host's memory
    outside tensors.
    """
    with other_threads.held_back(), collector.collector_paused(), tensors.undisturbed():
        return _census(roots, blocks, host_total, optimized, limit, once_frozen, with_host)


def quick_census(roots: Sequence[Root], with_host: bool = False) -> Census:
    """Only what the roots reach, for a cell that is running. A huge collection is left out."""
    small = [root for root in roots if not _is_huge(root.value)]
    with other_threads.held_back(0.05), collector.collector_paused(), tensors.undisturbed():
        walk, table = Walk(_QUICK_OBJECTS).run(small), StorageTable({})
        holdings = with_graphs(drafts_of(walk, table), table, may_fork=False)
        huge = [root for root in roots if _is_huge(root.value)]
        outside = outside_tensors.find(walk, table.storages, huge) if with_host and walk.complete else []
        return Census(table.storages, holdings, also_held(walk, table), is_whole=walk.complete, outside_tensors=outside)


def _is_huge(value: Any) -> bool:
    return id(type(value)) in map(id, (list, tuple, dict)) and len(value) > _QUICK_OBJECTS // 4


def _census(
    roots: Sequence[Root],
    blocks: dict[str, dict[int, int]],
    host_total: int | None,
    optimized: Collection[int],
    limit: int,
    once_frozen: Collection[int],
    with_host: bool,
) -> Census:
    """A function of its own, so that the walk is freed before the collector may run over it."""
    walk, table = Walk(limit).run(roots), StorageTable(blocks)
    holdings = with_graphs(drafts_of(walk, table), table)
    holdings += _buckets(walk, table, blocks)
    gaps = []
    if not walk.complete:
        gaps.append(f"The list of holders is partial: the search stopped after {limit:,} objects.")
    if host_total is None or _is_much_unexplained(table, blocks, host_total):
        search_garbage = walk.complete and not other_threads.are_working()
        holdings += _nameless(table, search_garbage, counts_host=host_total != 0)
    table.storages = counted_once(table.storages)
    holdings = _with_remainder(holdings, table, blocks, host_total)
    if any(holding.graphs and not holding.graphs.complete for holding in holdings):
        gaps.append(f"Some graphs were too long to follow to the end ({MOST_NODES:,} nodes; fewer outside Linux).")
    if not saved.is_readable() and any(holding.graphs for holding in holdings):
        gaps.append("This build of PyTorch 2.9 does not show what graphs have saved. PyTorch 2.10 and later do.")
    live = {id(weight) for node in walk.optimizers for weight in modules.parameters_of(node.value)}
    return Census(
        storages=table.storages,
        holdings=holdings,
        weights=_weights(walk, table, once_frozen, {*optimized, *live}),
        optimizers=_optimizers(walk),
        modules=walk.module_names,
        gaps=gaps,
        is_whole=walk.complete,
        outside_tensors=outside_tensors.find(walk, table.storages) if with_host else [],
        also_held=also_held(walk, table),
    )


def _buckets(walk: Walk, table: StorageTable, blocks: dict[str, dict[int, int]]) -> list[Holding]:
    """DistributedDataParallel's gradient buckets. On a GPU they are the unexplained blocks of the right sizes."""
    holdings = []
    for node, _ in walk.modules:
        if not distributed.is_wrapper(node.value):
            continue
        device, sizes, _ = distributed.buckets(node.value)
        found = [table.add(bucket) for bucket in heap.host_buckets(node.value)]
        for size in sizes:
            free = [
                (count, address) for address, count in blocks.get(device, {}).items() if (device, address) not in table
            ]
            if closest := min((block for block in free if 0 <= block[0] - size <= MiB), default=None):
                found.append(table.add(Storage(device, closest[1], closest[0], "gradients")))
        holdings.append(Holding(f"{node.path}.reducer", node.root.path, "gradients", frozenset(found), len(found)))
    return holdings


def _unexplained_blocks(table: StorageTable, blocks: dict[str, dict[int, int]]) -> list[Storage]:
    """Those that look like cuBLAS's workspaces have the role "other"."""
    unknown = [(name, *block) for name in blocks for block in blocks[name].items() if (name, block[0]) not in table]
    alike = Counter((device, size) for device, _, size in unknown)
    usual = cuda.workspace_sizes() if cuda.keeps_workspaces() else set()
    workspaces = {
        (device, size) for (device, size), count in alike.items() if size in usual and count <= _MOST_WORKSPACES
    }
    return [
        Storage(device, address, size, "other" if (device, size) in workspaces else None)
        for device, address, size in unknown
    ]


def _is_much_unexplained(table: StorageTable, blocks: dict[str, dict[int, int]], host_total: int) -> bool:
    # A workspace of a round size may as well be a tensor, and only the search can tell.
    on_gpus = sum(
        storage.size for storage in _unexplained_blocks(table, blocks) if not storage.role or storage.size % MiB == 0
    )
    on_host = host_total - sum(storage.size for storage in table.storages if storage.device == HOST and storage.tracked)
    return on_gpus + max(0, on_host) >= _WORTH_A_SEARCH


def _strays(found: Iterable[Any], table: StorageTable) -> list[Any]:
    unseen = heap.with_gradients(table.unknown_among(found))
    return [value for value in unseen if any(storage.identity not in table for storage in heap.storages_of(value))]


def _nameless(table: StorageTable, search_garbage: bool, counts_host: bool) -> list[Holding]:
    holdings: list[Holding] = []
    strays = _strays(heap.all_tensors(), table)
    if search_garbage and _is_worth_a_search(strays, counts_host):
        del strays  # Or the search would take them for alive.
        kept = heap.garbage()
        holding = Holding(GARBAGE, GARBAGE, "garbage", frozenset(), through=heap.culprit(kept))
        kept += (found := _strays(heap.tensors_among(kept), table))
        holdings = with_graphs([draft(holding, found, table, {})], table)
        strays = _strays(heap.all_tensors(), table)
    holding = Holding(UNREACHABLE, UNREACHABLE, "unreachable", frozenset())
    return holdings + with_graphs([draft(holding, strays, table, {})], table)


def _is_worth_a_search(strays: list[Any], counts_host: bool) -> bool:
    storages = (storage for value in strays for storage in heap.storages_of(value))
    size = sum(storage.size for storage in storages if counts_host or storage.device != HOST)
    return size >= _WORTH_A_SEARCH or any(tensors.is_tensor(value) and tensors.has_graph(value) for value in strays)


def _with_remainder(
    holdings: list[Holding], table: StorageTable, blocks: dict[str, dict[int, int]], host_total: int | None
) -> list[Holding]:
    """Memory that the allocators count and that no Python object accounts for."""
    rest = _unexplained_blocks(table, blocks)
    if (on_host := (host_total or 0) - sum(storage.size for storage in table.storages if storage.device == HOST)) > 0:
        rest.append(Storage(HOST, 0, on_host))
    last = holdings.pop() if holdings and holdings[-1].kind == "unreachable" else None
    last = last or Holding(UNREACHABLE, UNREACHABLE, "unreachable", frozenset())
    holdings.append(dataclasses.replace(last, storages=last.storages.union(map(table.add, rest))))
    return [holding for holding in holdings if holding.storages or holding.graphs]


def _optimizers(walk: Walk) -> list[Optimizer]:
    owners = {id(node.value) for node in walk.optimizers}
    elsewhere = {
        id(leaf.value)
        for anchor, leaves in (walk.leaves.items() if owners else ())
        if not any(id(node.value) in owners for node in anchor.chain()) and not anchor.root.kind
        for leaf in leaves
    }
    return [
        Optimizer(node.path, id(node.value), len(own), sum(id(parameter) not in elsewhere for parameter in own))
        for node in walk.optimizers
        if (own := modules.parameters_of(node.value)) and node.anchor is None
    ]


def _weights(walk: Walk, table: StorageTable, once_frozen: Collection[int], optimized: set[int]) -> list[Weights]:
    found = []
    for node, top in walk.modules:
        if own := [pair for pair in modules.members(node.value, "_parameters") if tensors.is_tensor(pair[1])]:
            path = node.path
            unread = [(step, tensors.gradient(weight)) for step, weight in own if id(weight) not in optimized]
            gradients = tuple(
                (f"{path}{step}.grad", number) for step, grad in unread if grad is not None for number in table.of(grad)
            )
            trainable = any(tensors.requires_grad(weight) for _, weight in own)
            thawed = any(
                id(weight) in once_frozen or tensors.attributes(weight).get(FREEZE_NOTE) in ("thawed", "restored")
                for _, weight in own
            )
            found.append(Weights(path, top.path, trainable, len(unread) < len(own), gradients, thawed))
    return found
