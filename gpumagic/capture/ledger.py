"""One device's blocks, from its allocations and frees."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable

from gpumagic.record.trace import BEFORE, NEVER, Block, Detail, Label, Origin, Site

_ROUNDING = 1 << 20
UNKNOWN = 0
"""The address in an event from a recorder that has sizes only."""


class Ledger:
    """Kept in columns: an object per event would set off the garbage collector, and so change the cell's memory."""

    def __init__(self, older: Iterable[tuple[int, int]] = ()) -> None:
        """`older` has the address and size of each block from before the cell, those likeliest to be freed last."""
        self._addresses, self._sizes, self._born, self._freed = array("Q"), array("q"), array("q"), array("q")
        self._events = array("q")
        self._by_address: dict[int, int] = {}
        self._by_size: defaultdict[int, list[int]] = defaultdict(list)
        self._labels: list[tuple[int, int, int, Label | None]] = []
        self._labelled: dict[int, Label] = {}
        self._origins: dict[int, Origin] = {}
        self._reads: dict[int, list[int]] = {}
        self._caught_up_at = {BEFORE}
        self.level = 0
        self.guessed = False
        """Whether a free without an address could have meant any of several blocks."""
        self._uncertain: dict[int, int] = {}
        for address, size in older:
            self._add(BEFORE, size, address)

    def __len__(self) -> int:
        return len(self._events)

    @property
    def lacks_addresses(self) -> bool:
        return any(self._by_size.values())

    def allocate(self, time: int, size: int, address: int) -> None:
        if address in self._by_address:  # Its free went unseen.
            self.free(time, 0, address)
        self._events.append(self._add(time, size, address))

    def free(self, time: int, size: int, address: int) -> None:
        """A block that the ledger does not know is ignored: it is not part of `level`."""
        index = self._by_address.pop(address, None)
        if index is None and (index := self._match(size, address)) is None:
            return
        self._release(index, time)

    def _release(self, index: int, time: int) -> None:
        self._freed[index] = time
        self.level -= self._sizes[index]
        self._events.append(~index)

    def catch_up(self, time: int, blocks: Iterable[tuple[int, int]]) -> None:
        """After a pause, these are the blocks that exist. One that is where it was keeps its history."""
        wanted = dict(blocks)
        for candidates in self._by_size.values():
            for index in candidates:
                if self._addresses[index]:
                    self._by_address[self._addresses[index]] = index
            for index in candidates:
                if self._by_address.get(self._addresses[index]) != index:
                    self._release(index, time)
        self._by_size.clear()
        self._uncertain.clear()
        for address, index in list(self._by_address.items()):
            if wanted.get(address) == self._sizes[index]:
                del wanted[address]
            else:
                self.free(time, 0, address)
        for address, size in wanted.items():
            self.allocate(time, size, address)
        self._caught_up_at.add(time)

    def label(self, time: int, address: int, size: int, label: Label | None) -> None:
        """Label, for its whole life, the block that is at `address` at `time`. None only tells it its address."""
        self._labels.append((time, address, size, label))

    def label_newest(self, label: Label) -> None:
        """For a block too short-lived to be found by its time."""
        self._labelled[len(self._sizes) - 1] = label

    def see(self, address: int, origin: Origin, read_at: int | None) -> None:
        """An operator has made the block that is at `address` now, or has read it."""
        if (index := self._by_address.get(address)) is not None:
            self._origins.setdefault(index, origin)
            self._reads.setdefault(index, []).extend([read_at] if read_at else [])

    def detail(self, site_at: Callable[[int], Site], peak: int | None, until: int = NEVER) -> Detail:
        labels = self._resolve_labels()
        rows = zip(self._addresses, self._sizes, self._born, self._freed, strict=True)
        blocks = [
            Block(
                address=address or None,
                size=size,
                born=born,
                freed=freed,
                site=None if born in self._caught_up_at else site_at(born),
                label=labels.get(index),
                origin=self._origins.get(index),
                reads=tuple(self._reads[index]) if index in self._reads else None,
            )
            for index, (address, size, born, freed) in enumerate(rows)
        ]
        events = [
            event for event in self._events if (self._born[event] if event >= 0 else self._freed[~event]) <= until
        ]
        return Detail(blocks, events, peak)

    def _add(self, time: int, size: int, address: int) -> int:
        index = len(self._sizes)
        self._addresses.append(address)
        self._sizes.append(size)
        self._born.append(time)
        self._freed.append(NEVER)
        if address == UNKNOWN:
            self._by_size[size].append(index)
        else:
            self._by_address[address] = index
        self.level += size
        return index

    def _match(self, size: int, address: int) -> int | None:
        """The youngest block of this size, where either it or the free lacks an address."""
        candidates = self._by_size[size]
        if address == UNKNOWN and not candidates:
            # After a guess, any of these addresses may be free, so none of them can be trusted.
            alike = {known: index for known, index in self._by_address.items() if self._sizes[index] == size}
            self._uncertain |= alike
            candidates += map(self._by_address.pop, alike)
        if (known := self._uncertain.pop(address, None)) in candidates:
            return candidates.pop(candidates.index(known))
        self.guessed |= len(candidates) > 1
        return candidates.pop() if candidates else None

    def _resolve_labels(self) -> dict[int, Label]:
        at_address: defaultdict[int, list[int]] = defaultdict(list)
        nameless: defaultdict[int, list[int]] = defaultdict(list)
        for index, address in enumerate(self._addresses):
            (at_address[address] if address else nameless[self._sizes[index]]).append(index)
        labels = dict(self._labelled)
        for time, address, size, label in sorted(self._labels, key=lambda entry: entry[1] == UNKNOWN):
            if address == UNKNOWN and label:
                self._label_by_size(time, size, label, labels)
                continue
            lived_here = at_address[address]
            position = bisect_right(lived_here, time, key=self._born.__getitem__)
            found = lived_here[position - 1] if position and self._freed[lived_here[position - 1]] > time else None
            if found is None and (found := self._adopt(nameless[size], time, label)) is not None:
                self._addresses[found] = address
                lived_here.insert(position, found)
            # A block may be rounded up, but one that is smaller is a stranger at a reused address.
            if label and found is not None and self._sizes[found] >= size:
                known = labels.setdefault(found, label)
                if known.category == label.category and known.module < 0:
                    labels[found] = label
        return labels

    def _label_by_size(self, time: int, size: int, label: Label, labels: dict[int, Label]) -> None:
        """For memory that no tensor leads to. It outlives its step, and a GPU rounds its size up."""
        for index, found in enumerate(self._sizes):
            fits = found == size or (found % 512 == 0 and 0 < found - size <= (_ROUNDING if size > _ROUNDING else 511))
            lasts = self._born[index] == BEFORE or self._freed[index] == NEVER
            if fits and lasts and index not in labels and self._born[index] <= time < self._freed[index]:
                labels[index] = label
                return

    def _adopt(self, candidates: list[int], time: int, label: Label | None) -> int | None:
        """Among blocks of one size, weights are the oldest; gradients and optimizer state are the youngest."""
        order = range(len(candidates))
        for position in order if label and label.category == "parameters" else reversed(order):
            if self._born[candidates[position]] <= time < self._freed[candidates[position]]:
                return candidates.pop(position)
        return None
