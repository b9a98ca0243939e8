"""Who holds host memory outside tensors: arrays, data frames, images, text and open figures."""

import sys
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any

from gpumagic.record.census import FIGURES, Held, Holding, Storage
from gpumagic.record.report import HOST
from gpumagic.record.units import KiB, listing, plural
from gpumagic.retention import object_layout, object_sizes
from gpumagic.retention.object_sizes import Buffer
from gpumagic.retention.roots import Root
from gpumagic.retention.walk import Node, Walk

_LEAST = 512 * KiB
_FEW = 16
_OBJECTS = "Python objects"
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)


def find(walk: Walk, storages: Sequence[Storage], unwalked: Sequence[Root] = ()) -> list[Held]:
    """Largest first. `unwalked` are collections too large to walk, of which a sample is measured."""
    lent = sorted((storage.address, storage.address + storage.size) for storage in storages if storage.device == HOST)
    tallies: dict[Node, _Tally] = {}
    skipped = [Node(root.value, None, root.path, root) for root in unwalked]
    for node, buffer in _buffers(walk, skipped):
        at = bisect_right(lent, (buffer.address, sys.maxsize))
        if buffer.size and not (at and buffer.address < lent[at - 1][1]):  # Or a tensor has it, and it counts there.
            anchor = node.anchor or node
            (tallies.get(anchor) or tallies.setdefault(anchor, _Tally())).add(buffer)
    found = [_held(anchor, tally) for anchor, tally in tallies.items() if tally.size >= _LEAST]
    return sorted([*found, *_open_figures()], key=lambda held: -held.bytes)


class _Tally:
    __slots__ = ("counts", "size", "sizes")

    def __init__(self) -> None:
        self.size, self.sizes, self.counts = 0, Counter[str](), Counter[str]()

    def add(self, buffer: Buffer) -> None:
        self.size += buffer.size
        self.sizes[buffer.noun] += buffer.size
        self.counts[buffer.noun] += 1


def _buffers(walk: Walk, skipped: list[Node]) -> Iterator[tuple[Node, Buffer]]:
    kinds: dict[int, tuple[object_sizes.Reader | None, Any]] = {}
    figures = set(map(id, _figures()))
    for node in {id(node.value): node for node in walk.long_texts[::-1]}.values():
        yield node, Buffer("string" if type(node.value) is str else "bytes object", sys.getsizeof(node.value))
    for node in (*filter(None, walk.nodes.values()), *skipped):
        if (known := kinds.get(id(kind := type(node.value)))) is None:
            known = kinds[id(kind)] = (object_sizes.reader_for(kind), _base_of(kind))
        reader, base = known
        buffer = None
        if reader:
            buffer = reader(node.value)
        elif base:
            buffer = _entries(node.value, base, walk)
        if buffer and not (figures and any(id(above.value) in figures for above in node.chain())):
            yield node, buffer


def _base_of(kind: type) -> Any:
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


def _entries(container: Any, base: Any, walk: Walk) -> Buffer | None:
    """Those that the walk passed over: numbers, text, and long runs of plain containers."""
    sample, length = object_sizes.sample_of(container, base)
    if length < _FEW and not any(map(object_layout.is_long_text, sample)):
        return None
    size = object_sizes.sampled_bytes(sample, length, walk.nodes) + base.__sizeof__(container)
    return Buffer(_OBJECTS, size)


def _held(anchor: Node, tally: _Tally) -> Held:
    value, kind = anchor.value, type(anchor.value)
    base, name = _base_of(kind), object_layout.name_of(kind)
    items = base.__len__(value) if base else 0
    chief = [noun for noun, size in tally.sizes.most_common() if 10 * size >= tally.size]
    words = [_objects_in(value, base) if noun == _OBJECTS else plural(tally.counts[noun], noun) for noun in chief]
    if base and items and object_layout.package_of(type(object_sizes.sample_of(value, base)[0][0])) == "pandas":
        words = [plural(items, "data frame")]
    holding = Holding(
        anchor.path + anchor.root.where,
        anchor.root.path,
        anchor.kind or "container",
        frozenset(),
        items=items,
        most_items=deque.maxlen.__get__(value) if base is deque else None,
        type_name=name,
        contents="a data frame" if name == "DataFrame" else listing(words),
    )
    return Held(tally.size, 0, holding)


def _objects_in(value: Any, base: Any) -> str:
    sample, length = object_sizes.sample_of(value, base) if base else ([], 0)
    kinds = {object_layout.name_of(type(entry)) for entry in sample}
    return plural(length, f"{kinds.pop()} object") if len(kinds) == 1 else _OBJECTS


def _figures() -> list[Any]:
    """pyplot keeps each until it is closed, whether or not a variable names it."""
    registry = getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
    return [manager.canvas.figure for manager in list(registry.figs.values())] if registry else []


def _open_figures() -> list[Held]:
    if not (figures := _figures()):
        return []
    contents = plural(len(figures), "figure")
    holding = Holding(FIGURES, FIGURES, "container", frozenset(), items=len(figures), contents=contents)
    return [Held(object_sizes.figure_bytes(figures), 0, holding)]
