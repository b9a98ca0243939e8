"""A DataLoader's worker processes, which only its private iterator knows."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import dataloader

from gpumagic.internals.patches import surround


def watch_workers(
    started: Callable[[Any, list[int], bool], None], stopping: Callable[[], None]
) -> Iterator[Callable[[], None]]:
    """`started` gets the loader, the pids, and whether those were just forked. Yields the undo of each patch."""

    def reset(iterator: Any, loader: Any, first_iter: bool = False) -> None:
        workers = getattr(iterator, "_workers", ())
        is_forked = all(type(getattr(worker, "_popen", None)).__module__.endswith("popen_fork") for worker in workers)
        started(loader, [worker.pid for worker in workers], first_iter and is_forked)

    def shut_down(iterator: Any) -> None:
        if not getattr(iterator, "_shutdown", True):
            stopping()

    kind = dataloader._MultiProcessingDataLoaderIter
    yield surround(kind, "_reset", reset)  # At the start of each epoch, for persistent workers too.
    yield surround(kind, "_shutdown_workers", shut_down)
