"""Whether the blocks of a run on GPUs without a limit would each have found room on a real one."""

import random
from collections import Counter

import torch

from gpumagic.dryrun.gpu.allocator import EMPTIED, EXPANDABLE, Allocator
from gpumagic.dryrun.job import NO_LIMIT, History
from gpumagic.record.units import MiB

_OTHER_LAYOUTS, _MOST_LOST = 12, 0.03
_PAGE, _SMALL = 20 * MiB, MiB


def finds_room(gpu: Allocator, room: int) -> bool:
    """Of equal free blocks the allocator takes the lowest, and one such choice can strand a large part of the GPU.

    The driver decides which is lowest, so the run must work out with the segments in several other orders too.
    """
    if gpu.reserved_peak <= room or gpu.peak > room:
        return gpu.reserved_peak <= room
    if EXPANDABLE in gpu.history:
        return _reserved_in_pages(gpu.history) <= room
    chances = map(random.Random, range(_OTHER_LAYOUTS))
    most_lost = max(0, min(_MOST_LOST * room, room - gpu.reserved_at_start))  # What was there has found its room.
    others = [Allocator(0, int(room - most_lost * chance.random()), chance) for chance in chances]
    try:
        for allocator in (Allocator(0, room), *others):
            repeat(gpu.history, allocator)
    except torch.OutOfMemoryError:
        return False
    return True


def repeat(history: History, allocator: Allocator) -> dict[int, int]:
    """Returns where each block that is left has come to lie."""
    places = {}
    for address, size in history:
        if (address, size) == EMPTIED:
            allocator.empty_cache()
        elif size:
            places[address] = allocator.allocate(size)[0]
        else:
            allocator.free(places.pop(address))
    return places


def _reserved_in_pages(history: History) -> int:
    """With expandable segments, large blocks lie in one endless segment, of which only the pages in use count."""
    switch, older, newer = history.index(EXPANDABLE), Allocator(0, NO_LIMIT), Allocator(0, NO_LIMIT)
    repeat(history[:switch], older)
    older.empty_cache()
    newer.free(newer.allocate(endless := NO_LIMIT // 2)[0])
    places, users, most = dict[int, tuple[int, range]](), Counter[int](), 0
    for address, size in history[switch:]:
        if size > 0:
            here = newer.allocate(size)[0]
            places[address] = here, range(here // _PAGE, (here + size - 1) // _PAGE + 1) if size > _SMALL else range(0)
            before = len(users)
            users.update(places[address][1])
            # Under a limit on its memory, PyTorch asks for room for the whole block, whatever pages it has already.
            needed = before + len(places[address][1]) if len(users) > before else before
            most = max(most, _PAGE * needed + newer.reserved - endless)
        elif address in places:
            here, pages = places.pop(address)
            newer.free(here)
            users -= Counter(pages)
    return older.reserved + most
