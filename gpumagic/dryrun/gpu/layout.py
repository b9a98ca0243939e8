"""Lay the simulated GPU out as the real one is now. In a used kernel, where the tensors lie decides what still fits."""

from collections.abc import Sequence

from gpumagic.dryrun.job import NO_LIMIT, Segment
from gpumagic.dryrun.world import world
from gpumagic.internals import cuda


def copy_segments(segments: Sequence[Segment]) -> None:
    """Each block that is in use waits in `world.placed` for the storage that it stands for."""
    rooms = [gpu.room for gpu in world.gpus]
    gaps = []
    for gpu in world.gpus:
        gpu.room = NO_LIMIT
    for index, blocks in segments:
        gpu = world.gpus[index]
        # Every gap so far is still taken, so the pieces can only come out of this segment, and in order.
        gpu.free(gpu.allocate(sum(size for _, size in blocks))[0])
        for address, size in blocks:
            here = gpu.allocate(size)[0]
            if address is None:
                gaps.append((gpu, here))
            else:
                world.placed[index, address] = (here, size)
    for gpu, address in gaps:
        gpu.free(address)
    for gpu, room in zip(world.gpus, rooms, strict=True):
        gpu.room = room


def adopt_workspaces() -> None:
    """What no variable has claimed stays where it is. That includes cuBLAS's workspaces, which need no second one."""
    for (index, _), (_, size) in world.placed.items():
        unclaimed = [key for key in ((index, size, False), (index, size, True)) if key not in world.workspaces]
        if size in cuda.workspace_sizes() and unclaimed:
            world.workspaces[unclaimed[0]] = None
