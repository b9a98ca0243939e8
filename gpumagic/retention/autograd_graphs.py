"""What autograd graphs keep alive."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpumagic.internals import autograd, saved, tensors
from gpumagic.record.census import Location
from gpumagic.record.report import Shaped
from gpumagic.retention import forked
from gpumagic.retention.roots import Root
from gpumagic.retention.walk import Walk

MOST_NODES = 400_000
LONGEST_CHAIN = 2_500
"""Python wrappers of nodes outlive the walk, and freeing a chain of 10,000 can overflow a thread's stack."""
_OBJECTS_PER_NODE = 2_000
_MARK = "gpumagic"
_LARGE = 256 << 10
_CASTS = ("ToCopyBackward0", "TBackward0")


@dataclass(frozen=True)
class Walked:
    places: frozenset[Location]
    nodes: int
    uses: tuple[int, ...]
    saves_tensors: bool
    ran_backward: bool
    complete: bool
    is_opaque: bool
    forms: dict[Location, Shaped]
    is_cyclic: bool
    """Whether the graph has saved one of the very tensors that it belongs to."""


class _Mark:
    """A long graph that has been looked into holds this, for as long as it lives."""


_long_graphs: weakref.WeakSet[_Mark] = weakref.WeakSet()


def large_form(tensor: Any, size: int) -> Shaped | None:
    """The shape of a tensor that fills a large storage."""
    return tensors.shaped(tensor) if size >= _LARGE and tensors.element_bytes(tensor) == size else None


def walk_graphs(groups: Sequence[Sequence[Any]], may_fork: bool = True) -> list[Walked]:
    """Walk each group's graphs: here if they are short, and otherwise in a forked copy of this process."""
    with tensors.undisturbed():
        if not groups or are_short(tensor for group in groups for tensor in group):
            return _Walker(lambda node: True).all(groups)
        found = forked.in_fork(lambda: _Walker(lambda node: True).all(groups)) if may_fork else None
        return found or _Walker(lambda node: _MARK in node.metadata).all(groups)


def are_short(held: Iterable[Any]) -> bool:
    """Whether no path through their graphs is too long. Finding out wraps nodes, so it is not done again if one is."""
    if _long_graphs:
        return False
    heights: dict[int, tuple[Any, int]] = {}
    for start in filter(None, map(autograd.node_of, held)):
        path = [(start, autograd.next_nodes(start))]
        while path and len(heights) < MOST_NODES:
            node, children = path[-1]
            unseen = next((child for child in children if id(child) not in heights), None)
            height = 1 + max((heights[id(child)][1] for child in children), default=0) if unseen is None else 0
            if len(path) + height > LONGEST_CHAIN:
                _long_graphs.add(mark := _Mark())
                for visited, _ in (*path, *heights.values()):
                    if autograd.leaf_of(visited) is None:  # A weight's own node outlives the graph.
                        visited.metadata[_MARK] = mark if any(visited is known for known in (node, start)) else None
                return False
            if unseen is None:
                heights[id(node)] = (path.pop()[0], height)
            else:
                path.append((unseen, autograd.next_nodes(unseen)))
    return True


@dataclass(slots=True)
class _Facts:
    node: Any
    children: list[Any]
    places: list[Location]
    leaf: Any
    saves: bool
    released: bool
    saved_ids: set[int]


class _Walker:
    def __init__(self, may_wrap: Callable[[Any], bool]) -> None:
        self._may_wrap = may_wrap
        self._facts: dict[int, _Facts] = {}
        self._forms: dict[Location, Shaped] = {}
        self._visits_left = 5 * MOST_NODES
        self._opened: dict[int, tuple[object, list[Any]]] = {}

    def all(self, groups: Sequence[Sequence[Any]]) -> list[Walked]:
        return [self._group(group) for group in groups]

    def _group(self, group: Sequence[Any]) -> Walked:
        visited: dict[int, _Facts] = {}
        complete = all(self._visit(autograd.node_of(tensor), visited) for tensor in group)
        saving, released = (sum(getattr(facts, flag) for facts in visited.values()) for flag in ("saves", "released"))
        places = frozenset(place for facts in visited.values() for place in facts.places)
        is_opaque = not saved.is_readable() or any(autograd.is_opaque(facts.node) for facts in visited.values())
        uses = _typical_uses(visited)
        forms = {place: self._forms[place] for place in places if place in self._forms}
        own = set(map(id, group))
        is_cyclic = any(not own.isdisjoint(facts.saved_ids) for facts in visited.values())
        has_run = released * 4 > saving
        return Walked(places, len(visited), uses, saving > 0, has_run, complete, is_opaque, forms, is_cyclic)

    def _visit(self, start: Any, visited: dict[int, _Facts]) -> bool:
        pending = [] if start is None else [start]
        while pending:
            if id(node := pending.pop()) not in visited:
                self._visits_left -= 1
                facts = self._facts.get(id(node)) or self._read(node)
                if facts is None or self._visits_left < 0:
                    return False
                visited[id(node)] = facts
                pending += facts.children
        return True

    def _read(self, node: Any) -> _Facts | None:
        leaf = autograd.leaf_of(node)
        if len(self._facts) >= MOST_NODES or (leaf is None and not self._may_wrap(node)):
            return None
        children = autograd.next_nodes(node)
        kept = list(saved.values_of(node))
        if leaf is not None:
            held = [leaf, tensors.gradient(leaf)]
        else:
            held = [value for value in kept if tensors.is_tensor(value)]
        # A custom function's `ctx`, and what checkpointing and saved-tensor hooks keep, are ordinary Python objects.
        objects = [value for value in kept if not tensors.is_tensor(value)]
        held += self._tensors_in([*objects, vars(node)] if autograd.is_custom(node) else objects)
        located = [(place, tensor) for tensor in held if tensor is not None for place in tensors.places(tensor)]
        places = [place for place, _ in located]
        self._forms |= {place: form for place, tensor in located if (form := large_form(tensor, place.size))}
        facts = _Facts(node, children, places, leaf, bool(kept), saved.can_save(node) and not kept, set(map(id, kept)))
        self._facts[id(node)] = facts
        return facts

    def _tensors_in(self, objects: list[object]) -> Iterator[Any]:
        for value in objects:
            if id(value) not in self._opened:
                walk = Walk(_OBJECTS_PER_NODE, into_models=False).run([Root("", value)], with_hooks=False)
                leaves = (leaf.value for nodes in walk.leaves.values() for leaf in nodes)
                self._opened[id(value)] = (value, list(filter(tensors.is_tensor, leaves)))
            yield from self._opened[id(value)][1]


def _typical_uses(visited: dict[int, _Facts]) -> tuple[int, ...]:
    users: defaultdict[int, list[Any]] = defaultdict(list)
    for facts in visited.values():
        for child in {id(child) for child in facts.children}:
            users[child].append(facts.node)

    def uses_of(node: Any) -> list[Any]:
        """Autocast casts a weight once, and then uses the copy again and again."""
        found = users[id(node)]
        while len(found) == 1 and type(found[0]).__name__ in _CASTS and users[id(found[0])]:
            found = users[id(found[0])]
        return found

    leaves = [facts for facts in visited.values() if facts.leaf is not None]
    weights = [facts for facts in leaves if tensors.is_parameter(facts.leaf)]
    counted = sorted((uses_of(facts.node) for facts in weights or leaves), key=len)
    typical = counted[(len(counted) - 1) // 2 if weights else -1] if counted else []
    if not weights and leaves:  # With every weight frozen, each run may bring an input that requires grad.
        shape, runs = Counter(tensors.element_bytes(facts.leaf) for facts in leaves).most_common(1)[0]
        if runs > len(typical):
            inputs = [facts for facts in leaves if tensors.element_bytes(facts.leaf) == shape]
            typical = [user for facts in inputs for user in users[id(facts.node)][:1]]
    return tuple(sorted(map(autograd.node_number, typical)))
