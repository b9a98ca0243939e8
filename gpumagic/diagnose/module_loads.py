"""How much of an instant each module has, and which of them are repeated blocks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.categories import Categories
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.shares import lineage, module_of
from gpumagic.diagnose.timeline import Instant
from gpumagic.record.report import HOST, WEIGHTS, Category
from gpumagic.record.trace import NEVER, NO_MODULE, Block, Label, ModuleName, Trace
from gpumagic.record.units import MiB

LISTS = ("ModuleList", "ModuleDict", "DataParallel", "DistributedDataParallel")
"""Kinds that only pass the work on to their members."""


@dataclass
class Load:
    """A module's part of an instant, with its submodules'."""

    weights: int = 0
    work: int = 0
    saved: int = 0
    largest: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.work


def blocks_wanted(evidence: Evidence, device: str, instant: Instant) -> list[tuple[Block, Category]]:
    """The instant's blocks, with the one that was refused."""
    shortage, blocks = evidence.shortage, list(instant.blocks)
    if shortage and shortage.device == device and shortage.requested:
        blocks.append((Block(None, shortage.requested, instant.time, NEVER, shortage.site, None), "temporaries"))
    # Before it is a `.grad`, a large weight's gradient is known only by its size.
    weights = [block for block, kind in blocks if kind == "parameters" and block.size >= thresholds.NOTEWORTHY_WEIGHTS]
    for position, (block, _) in enumerate(blocks if weights else ()):
        if not block.label and block.site and block.site.phase in ("backward", "optimizer"):
            owner = next((weight for weight in weights if abs(weight.size - block.size) < 2 * MiB), None)
            if owner and owner.label:
                blocks[position] = (block._replace(label=Label("gradients", owner.label.module)), "gradients")
    return blocks


def loads(names: Sequence[ModuleName], blocks: list[tuple[Block, Category]]) -> defaultdict[int, Load]:
    found: defaultdict[int, Load] = defaultdict(Load)
    for block, category in blocks:
        for module in lineage(names, module_of(block)):
            load = found[module]
            if category in WEIGHTS:
                load.weights += block.size
            else:
                load.work += block.size
                if category == "activations":
                    load.saved += block.size
                load.largest = max(load.largest, block.size)
    return found


def owned_weights(evidence: Evidence) -> defaultdict[int, Load]:
    """Each module's weights, on any device. A replica's share one block, so one GPU alone can mislead."""
    blocks = (
        pair for history in evidence.histories.values() for pair in zip(history.blocks, history.categories, strict=True)
    )
    return loads(evidence.modules, [pair for pair in blocks if pair[1] == "parameters"])


def is_head(names: Sequence[ModuleName], load: dict[int, Load], module: int) -> bool:
    """Whether it has the model's last weights. A head that shares the embedding's weights has none, but is last."""
    *_, root = lineage(names, module)
    members = [part for part in range(len(names)) if root in lineage(names, part)]
    last_weighted = max((part for part in members if part in load and load[part].weights), default=root)
    return any(module in lineage(names, part) for part in members if part >= last_weighted)


def repeated_blocks(names: Sequence[ModuleName], load: dict[int, Load]) -> list[int]:
    """Sibling blocks of one class that hold most of the activations, and are deep enough to gain."""
    children: defaultdict[int, list[int]] = defaultdict(list)
    for index, name in enumerate(names):
        children[name.parent].append(index)
    scope = sum(load[root].work for root in children[NO_MODULE] if root in load)
    groups: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
    for parent, members in children.items():
        is_inside = parent != NO_MODULE
        is_alike = len({names[module].kind for module in members}) == 1 and names[members[0]].kind not in LISTS
        if is_inside and len(members) >= 2 and is_alike and children.get(members[0]):
            groups[names[members[0]].kind, len(list(lineage(names, parent)))].append(parent)
    for parents in sorted(groups.values(), key=lambda parents: len(list(lineage(names, parents[0])))):
        blocks = [
            load[module] for parent in parents for module in children[parent] if module in load and load[module].work
        ]
        is_deep = sum(block.work for block in blocks) >= 1.9 * sum(block.largest for block in blocks)
        if blocks and is_deep and 2 * sum(block.work for block in blocks) >= scope:
            return [module for parent in parents for module in children[parent]]
    return []


def parts_of(names: Sequence[ModuleName], parent: int) -> list[int]:
    """Those that are called: a list stands for its members."""
    found = [at for at, name in enumerate(names) if name.parent == parent]
    return [one for at in found for one in (parts_of(names, at) if names[at].kind in LISTS else [at])]


def holders_of_activations(names: Sequence[ModuleName], load: dict[int, Load]) -> list[int]:
    """Modules of any kind and model. Each has a small share, or has no parts that hold most of its own."""
    parents = {name.parent for name in names}
    pending = parts_of(names, NO_MODULE)
    found = []
    total = sum(load[model].work for model in pending)
    for module in pending:
        inner = [part for part in parts_of(names, module) if part in parents and load[part].work]
        if 4 * load[module].work > total and 2 * sum(load[part].work for part in inner) > load[module].work:
            pending += inner
        elif module in parents and 100 * load[module].work > total:
            found.append(module)
    return found


def patterns(names: Sequence[ModuleName], blocks: list[int]) -> list[str]:
    """The shortest paths that name the blocks."""
    by_parent: defaultdict[int, list[str]] = defaultdict(list)
    for block in blocks:
        by_parent[names[block].parent].append(names[block].path)
    found = []
    for parent, paths in by_parent.items():
        if parent == NO_MODULE or len(paths) == 1:
            found += paths
        elif len(paths) == sum(name.parent == parent for name in names):
            found.append(f"{names[parent].path}.*")
        else:
            is_start = paths == [f"{names[parent].path}[{index}]" for index in range(len(paths))]
            found += [f"{names[parent].path}[:{len(paths)}]"] if is_start else paths
    return found


def activations_by_module(trace: Trace) -> dict[str, int]:
    """By path, each module's own, when the most were alive. They are those on the GPUs, or else those on the CPU."""
    categories = Categories(trace.activity, trace.shortage.time if trace.shortage else None)
    made = {
        name: [
            block
            for block in device.detail.blocks
            if module_of(block) != NO_MODULE and categories.of(block) == "activations"
        ]
        for name, device in trace.devices.items()
        if device.detail
    }
    blocks = [block for name, found in made.items() if name != HOST for block in found] or made.get(HOST, [])
    changes = sorted(
        [*((block.born, block.size) for block in blocks), *((block.freed, -block.size) for block in blocks)]
    )
    levels = zip(accumulate(size for _, size in changes), (time for time, _ in changes), strict=True)
    fullest, sizes = max(levels, default=(0, 0))[1], Counter[str]()
    for block in blocks:
        if block.born <= fullest < block.freed:
            sizes[trace.activity.modules[module_of(block)].path] += block.size
    return sizes
