"""One device's blocks, from its allocations and frees."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable

from gpumagic.record.trace import BEFORE, NEVER, Block, Detail, Label, Site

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
        self._labels: list[tuple[int, int, int, Label]] = []
        self.level = 0
        self.guessed = False
        """Whether a free without an address could have meant any of several blocks."""
        self._older_by_size: defaultdict[int, list[int]] = defaultdict(list)
        self._uncertain: dict[int, int] = {}
        for address, size in older:
            self._older_by_size[size].append(self._add(BEFORE, size, address))

    def __len__(self) -> int:
        return len(self._events)

    def allocate(self, time: int, size: int, address: int) -> None:
        if address in self._by_address:  # Its free went unseen.
            self.free(time, 0, address)
        self._events.append(self._add(time, size, address))

    def free(self, time: int, size: int, address: int) -> None:
        """A block that the ledger does not know is ignored: it is not part of `level`."""
        index = self._by_address.pop(address, None)
        if index is None and (index := self._match(size, address)) is None:
            return
        self._freed[index] = time
        self.level -= self._sizes[index]
        self._events.append(~index)

    def label(self, time: int, address: int, size: int, label: Label) -> None:
        """Give a label, for its whole life, to the block that is at `address` at `time`."""
        self._labels.append((time, address, size, label))

    def detail(self, site_at: Callable[[int], Site], peak: int | None, until: int = NEVER) -> Detail:
        labels = self._resolve_labels()
        rows = zip(self._addresses, self._sizes, self._born, self._freed, strict=True)
        blocks = [
            Block(address or None, size, born, freed, None if born == BEFORE else site_at(born), labels.get(index))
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
            for index in self._older_by_size.pop(size, ()):
                if self._by_address.get(self._addresses[index]) == index:
                    self._uncertain[self._addresses[index]] = self._by_address.pop(self._addresses[index])
                    candidates.append(index)
        if (known := self._uncertain.pop(address, None)) in candidates:
            return candidates.pop(candidates.index(known))
        self.guessed |= len(candidates) > 1
        return candidates.pop() if candidates else None

    def _resolve_labels(self) -> dict[int, Label]:
        at_address: defaultdict[int, list[int]] = defaultdict(list)
        nameless: defaultdict[int, list[int]] = defaultdict(list)
        for index, address in enumerate(self._addresses):
            (at_address[address] if address else nameless[self._sizes[index]]).append(index)
        labels: dict[int, Label] = {}
        for time, address, size, label in self._labels:
            lived_here = at_address[address]
            position = bisect_right(lived_here, time, key=self._born.__getitem__)
            found = lived_here[position - 1] if position and self._freed[lived_here[position - 1]] > time else None
            if found is None and (found := self._adopt(nameless[size], time, label)) is not None:
                self._addresses[found] = address
                lived_here.insert(position, found)
            # A block may be rounded up, but one that is smaller is a stranger at a reused address.
            if found is not None and self._sizes[found] >= size:
                known = labels.setdefault(found, label)
                if known.category == label.category and known.module < 0:
                    labels[found] = label
        return labels

    def _adopt(self, candidates: list[int], time: int, label: Label) -> int | None:
        """Among blocks of one size, weights are the oldest; gradients and optimizer state are the youngest."""
        alive = [index for index in candidates if self._born[index] <= time < self._freed[index]]
        if not alive:
            return None
        candidates.remove(found := alive[0 if label.category == "parameters" else -1])
        return found
