"""From a walk's leaves to holdings: one per path, each with its storages."""

import dataclasses
import re
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from gpumagic.internals import modules, tensors
from gpumagic.record.census import FAILED_FRAMES, Graphs, Holding, Kind, Location, Storage
from gpumagic.record.report import Category, Shaped
from gpumagic.retention import object_layout
from gpumagic.retention.autograd_graphs import large_form, walk_graphs
from gpumagic.retention.walk import Node, Walk

_INDEX = re.compile(r"\[\d+\]")
_FEWEST_SIBLINGS = 3
_PRECEDENCE: dict[Kind, int] = {
    "model": 0,
    "gradients": 1,
    "optimizer": 2,
    "fresh": 4,
    "output": 5,
    "traceback": 5,
    "script": 5,
}


class StorageTable:
    """Numbers storages. On a GPU, a storage takes up its whole block."""

    def __init__(self, blocks: dict[str, dict[int, int]]) -> None:
        self.storages: list[Storage] = []
        self._blocks = blocks
        self._numbers: dict[tuple[str, int], int] = {}
        self._by_value: dict[int, list[int]] = {}
        self._storage_objects: dict[int, object] = {}

    def __contains__(self, place: tuple[str, int]) -> bool:
        return place in self._numbers

    def unknown_among(self, values: Iterable[Any]) -> list[Any]:
        return [value for value in values if id(value) not in self._by_value and id(value) not in self._storage_objects]

    def add(self, storage: Storage) -> int:
        number = self._numbers.setdefault(storage.identity, len(self.storages))
        if number == len(self.storages):
            block = storage.device in self._blocks and self._blocks[storage.device].get(storage.address)
            self.storages.append(storage._replace(size=block, tracked=True) if block else storage)
        elif storage.size > self.storages[number].size:
            self.storages[number] = self.storages[number]._replace(size=storage.size)
        return number

    def of(self, value: Any, role: Category | None = None) -> list[int]:
        """The caller keeps `value` alive."""
        numbers = self._by_value.get(id(value))
        if numbers is None:
            numbers = self._by_value[id(value)] = []
            for storage in tensors.storages(value) if tensors.is_tensor(value) else (value,):
                self._storage_objects[id(storage)] = storage
                if place := tensors.locate(storage):
                    form = large_form(value, place.size) if value is not storage else None
                    numbers.append(self.add(Storage(*place, None, tensors.is_from_allocator(storage), form=form)))
        if role:
            for number in numbers:
                self.storages[number] = self.storages[number]._replace(role=self.storages[number].role or role)
        return numbers

    def at(self, places: Iterable[Location], forms: dict[Location, Shaped]) -> frozenset[int]:
        return frozenset(
            self.add(Storage(place.device, place.address, place.size, form=forms.get(place))) for place in places
        )


@dataclass
class Draft:
    """A holding whose graphs have not been walked yet."""

    holding: Holding
    attached: list[Any] = field(default_factory=list)


def draft(holding: Holding, values: Iterable[Any], table: StorageTable, roles: dict[int, Category]) -> Draft:
    unique = list({id(value): value for value in values}.values())
    fallback: Category | None = "optimizer" if holding.kind == "optimizer" else None
    storages = frozenset(number for value in unique for number in table.of(value, roles.get(id(value), fallback)))
    held = list(filter(tensors.is_tensor, unique))
    attached = list(filter(tensors.has_graph, held))
    bare = (value.nbytes() for value in unique if not tensors.is_tensor(value))
    shown = sum(map(tensors.element_bytes, held)) + (sum(bare) if len(held) < len(unique) else 0)
    scalars = all(tensors.element_count(tensor) == 1 for tensor in attached)
    holding = dataclasses.replace(holding, storages=storages, tensors=len(unique), attached=len(attached))
    return Draft(dataclasses.replace(holding, shown_bytes=shown, scalars=scalars), attached)


def with_graphs(drafts: list[Draft], table: StorageTable, may_fork: bool = True) -> list[Holding]:
    walked = iter(walk_graphs([draft.attached for draft in drafts if draft.attached], may_fork))
    holdings = []
    for draft in drafts:
        graphs = None
        if draft.attached:
            found = next(walked)
            facts = (found.nodes, found.uses, found.saves_tensors, found.ran_backward, found.complete, found.is_opaque)
            graphs = Graphs(table.at(found.places, found.forms), *facts)
        holdings.append(dataclasses.replace(draft.holding, graphs=graphs))
    return holdings


def drafts_of(walk: Walk, table: StorageTable) -> list[Draft]:
    """In order of precedence."""
    weight_names = _weight_names(walk)
    drafts = []
    for (path, where), anchors in _merge_siblings(walk.leaves).items():
        first = anchors[0]
        leaves = [leaf for anchor in anchors for leaf in walk.leaves[anchor]]
        is_single = len(anchors) == 1 and leaves[0] is first
        aliases = {
            alias.path
            for anchor in anchors
            for node in anchor.chain()
            for alias in walk.aliases.get(id(node.value), ())
        }
        kind = first.kind or ("tensor" if is_single else "container")
        if kind == "gradients" and len(leaves) == 1:
            path = leaves[0].path
        holding = Holding(
            path=path + ("[...]" if kind == "optimizer" else "") + where,
            root=first.root.path,
            kind=kind,
            storages=frozenset(),
            items=max(len({leaf.entry for leaf in walk.leaves[anchor]} - {None}) for anchor in anchors),
            most_items=deque.maxlen.__get__(first.value) if issubclass(type(first.value), deque) else None,
            type_name=object_layout.name_of(
                type(first.parent.value if kind == "optimizer" and first.parent else first.value)
            ),
            weights_of=_weights_of(first.value, weight_names),
            is_plain_float=is_single and tensors.is_tensor(first.value) and tensors.is_plain_float(first.value),
            aliases=frozenset(aliases),
        )
        drafts.append(made := draft(holding, [leaf.value for leaf in leaves], table, walk.roles))
        example = next(leaf for leaf in leaves if not made.attached or leaf.value is made.attached[0])
        made.holding = dataclasses.replace(made.holding, example=example.path)
    return sorted(drafts, key=_precedence)


def _precedence(each: Draft) -> tuple[int, bool, int]:
    """A failed call's frames reach all that their variables do, and a variable is the better name."""
    return _PRECEDENCE.get(each.holding.kind, 3), each.holding.path == FAILED_FRAMES, -each.holding.shown_bytes


def also_held(walk: Walk, table: StorageTable) -> dict[int, frozenset[str]]:
    found: defaultdict[int, set[str]] = defaultdict(set)
    if walk.aliases:
        for anchor, leaves in walk.leaves.items():
            for leaf in leaves:
                node = leaf.parent if leaf is not anchor else None
                while node is not None and node is not anchor and node.depth > anchor.depth:
                    for alias in walk.aliases.get(id(node.value), ()):
                        for number in table.of(leaf.value):
                            found[number].add((alias.anchor or alias).path)
                    node = node.parent
    return {number: frozenset(paths) for number, paths in found.items()}


def _merge_siblings(anchors: Iterable[Node]) -> dict[tuple[str, str], list[Node]]:
    """`blocks[0].cache`, `blocks[1].cache` and so on become `blocks[...].cache`."""
    by_pattern: defaultdict[tuple[str, str, Kind | None], list[Node]] = defaultdict(list)
    for anchor in anchors:
        pattern = _INDEX.sub("[...]", anchor.path) if anchor.depth else anchor.path
        by_pattern[pattern, anchor.root.where, anchor.kind].append(anchor)
    merged: defaultdict[tuple[str, str], list[Node]] = defaultdict(list)
    for (pattern, where, _), similar in by_pattern.items():
        for anchor in similar:
            merged[pattern if len(similar) >= _FEWEST_SIBLINGS else anchor.path, where].append(anchor)
    return merged


def _weight_names(walk: Walk) -> dict[str, str]:
    """Each outermost module, by the first key that its `state_dict` would have."""
    names: dict[str, str] = {}
    for node, top in walk.modules:
        if node is top:
            prefixes = {id(top.value): ""}
            for _, _, module in modules.tree(top.value):
                for key, child in modules.table(module, "_modules"):
                    prefixes.setdefault(id(child), f"{prefixes[id(module)]}{key}.")
                if own := modules.table(module, "_parameters"):
                    names.setdefault((prefixes[id(module)] + own[0][0]).removeprefix("module."), top.path)
                    break
    return names


def _weights_of(value: Any, names: dict[str, str]) -> str | None:
    if not issubclass(type(value), dict):
        return None
    keys = (key.removeprefix("module.") for key in list(dict.keys(value))[:64] if type(key) is str)
    return next((names[key] for key in keys if key in names), None)
