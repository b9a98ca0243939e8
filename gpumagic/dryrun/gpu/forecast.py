"""What a run with another batch size would need, from the allocations of two runs that were simulated."""

import torch

from gpumagic.dryrun.gpu import fragmentation
from gpumagic.dryrun.gpu.allocator import EXPANDABLE, Allocator
from gpumagic.dryrun.job import History


def are_alike(one: History, other: History) -> bool:
    """Whether they allocate and free in the same order, for as long as both go on."""
    is_in_step = all(bool(size) == bool(its) for (_, size), (_, its) in zip(one, other, strict=False))
    return is_in_step and EXPANDABLE not in one


def peak_at(one: History, other: History, position: float, room: int) -> int | None:
    """Each block's size lies on the line through its two sizes, which are at 0 and 1. None if one finds no room."""
    pairs = zip(one, other, strict=False)
    history = [(address, size and max(1, round(size + position * (its - size)))) for (address, size), (_, its) in pairs]
    allocator = Allocator(0, room)
    try:
        fragmentation.repeat(history, allocator)
    except torch.OutOfMemoryError:
        return None
    return allocator.peak
