"""A model of PyTorch's CUDA caching allocator, with its default settings."""

import random
from bisect import bisect_left, insort
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch

from gpumagic.capture.ledger import Ledger
from gpumagic.internals import clock
from gpumagic.internals.cuda import Counters
from gpumagic.record.units import MiB

_ROUNDING, _SMALL = 512, MiB
EMPTIED, EXPANDABLE = (0, 0), (0, -1)
"""In a history: the cache was emptied, and expandable segments were switched on."""


class _Segment(NamedTuple):
    size: int
    is_small: bool


class Allocator:
    """`room` is the GPU less its context."""

    frees: ClassVar[int] = 0
    """On all GPUs together."""

    def __init__(self, index: int, room: int, chance: random.Random | None = None) -> None:
        self.index, self.room = index, room
        self.allocated = self.peak = self.reserved = self.reserved_peak = self.events = self.retries = 0
        self.volume = 0
        """All the bytes that were ever asked for."""
        self.ledger: Ledger | None = None
        self.on_shortage: Callable[[int], None] = lambda requested: None
        self.used: dict[int, tuple[int, _Segment]] = {}
        self._free: dict[int, tuple[int, _Segment]] = {}
        self._free_ending_at: dict[int, int] = {}
        self._pools: dict[bool, list[tuple[int, int]]] = {True: [], False: []}
        self._next_address, self._chance = (index + 1) << 44, chance
        self.reserved_at_start = 0
        self.history: list[tuple[int, int]] = []
        """An address with the size that was asked for, or with 0 for a free."""

    def allocate(self, requested: int) -> tuple[int, int]:
        """The block's address and size."""
        size = -(-requested // _ROUNDING) * _ROUNDING
        self.volume += requested
        pool = self._pools[size <= _SMALL]
        position = bisect_left(pool, (size, 0))
        address = pool[position][1] if position < len(pool) else self._grow(size)
        found, segment = self._take(address)
        if found - size >= (_ROUNDING if segment.is_small else _SMALL + 1):
            self._put(address + size, found - size, segment)
            found = size
        self.used[address] = (found, segment)
        self.history.append((address, size))
        self.allocated, self.events = self.allocated + found, self.events + 1
        self.peak = max(self.peak, self.allocated)
        if self.ledger is not None:
            self.ledger.allocate(clock.now(), found, address)
        return address, found

    def free(self, address: int) -> None:
        size, segment = self.used.pop(address)
        self.history.append((address, 0))
        Allocator.frees += 1
        self.allocated, self.events = self.allocated - size, self.events + 1
        if self.ledger is not None:
            self.ledger.free(clock.now(), size, address)
        if address + size in self._free:
            size += self._take(address + size)[0]
        if address in self._free_ending_at:
            address = self._free_ending_at[address]
            size += self._take(address)[0]
        self._put(address, size, segment)

    def empty_cache(self) -> None:
        self.history.append(EMPTIED)
        self._release_segments()

    def _release_segments(self) -> None:
        for address, (size, segment) in list(self._free.items()):
            if size == segment.size:
                self.reserved -= self._take(address)[0]

    def reset_peaks(self) -> None:
        self.peak, self.reserved_peak = self.allocated, self.reserved

    def counters(self) -> Counters:
        return Counters(self.allocated, self.peak, self.reserved, self.reserved_peak, self.events, self.retries)

    @property
    def largest_cached(self) -> int:
        return max((size for size, _ in self._free.values()), default=0)

    def _grow(self, block: int) -> int:
        if block <= _SMALL:
            size = 2 * MiB
        elif block < 10 * MiB:
            size = 20 * MiB
        else:
            size = -(-block // (2 * MiB)) * 2 * MiB
        if self.reserved + size > self.room:
            self._release_segments()
            self.retries += 1
        if self.reserved + size > self.room:
            self.events += 1
            self.on_shortage(size)
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size} bytes. GPU {self.index} has a total capacity of "
                f"{self.room} bytes of which {self.room - self.reserved} bytes is free."
            )
        address, self._next_address = self._next_address, self._next_address + size + _ROUNDING  # So that none merge.
        if self._chance:
            address += self._chance.getrandbits(24) << 50
        self.reserved += size
        self.reserved_peak = max(self.reserved_peak, self.reserved)
        self._put(address, size, _Segment(size, block <= _SMALL))
        return address

    def _put(self, address: int, size: int, segment: _Segment) -> None:
        self._free[address], self._free_ending_at[address + size] = (size, segment), address
        insort(self._pools[segment.is_small], (size, address))

    def _take(self, address: int) -> tuple[int, _Segment]:
        size, segment = self._free.pop(address)
        del self._free_ending_at[address + size]
        pool = self._pools[segment.is_small]
        del pool[bisect_left(pool, (size, address))]
        return size, segment
