"""A `DataLoader` runs in this process, and stops loading once its batches are known to be all alike."""

import copy
import weakref
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from gpumagic.dryrun.repeats import Shapes, shapes_of
from gpumagic.dryrun.world import world
from gpumagic.internals import dispatch
from gpumagic.internals.patches import replace

_FEWEST_BATCHES = 8
_EQUAL_IMAGES, _EQUAL_ROWS = 512, 20_000
"""After so many of one shape, the rest are taken to have it too."""


@dataclass
class _History:
    is_stacked: bool
    """The default way to make a batch refuses rows that differ in shape."""
    shapes: Shapes | None = None
    batches: int = 0
    rows: int = 0
    example: Any = None

    def is_settled(self) -> bool:
        has_images = self.shapes is not None and any(
            dtype.is_floating_point and rank > 3 for dtype, rank in self.shapes.kinds
        )
        enough = 0 if self.is_stacked else _EQUAL_IMAGES if has_images else _EQUAL_ROWS
        return self.example is not None and self.batches >= _FEWEST_BATCHES and self.batches * self.rows >= enough


_histories: weakref.WeakKeyDictionary[DataLoader[Any], _History] = weakref.WeakKeyDictionary()


def install() -> None:
    iterate = DataLoader.__iter__

    def in_this_process(loader: DataLoader[Any]) -> Any:
        vars(loader).update(num_workers=0, pin_memory=False, persistent_workers=False)
        is_indexed = not isinstance(loader.dataset, IterableDataset)
        rows = len(loader.dataset) if is_indexed and isinstance(loader.dataset, Sized) else None
        world.loaders.add((loader.batch_size or getattr(loader.batch_sampler, "batch_size", None), rows))
        batches = iterate(loader)
        if world.may_skip and loader.batch_sampler is not None and is_indexed:
            is_stacked = loader.collate_fn is default_collate and (loader.batch_size or 0) > 1
            history = _histories.setdefault(loader, _History(is_stacked))
            dispatch.wrap_fetching(batches, lambda fetch: lambda indices: _fetched(history, fetch, indices))
        return batches

    replace(DataLoader, __iter__=in_this_process)


def _fetched(history: _History, fetch: Callable[[Any], Any], indices: Any) -> Any:
    if history.is_settled() and len(indices) == history.rows:
        if not history.is_stacked:
            world.note(f"Took every batch of a loader to be like its first {history.batches:,}, which had one shape", 1)
        return copy.deepcopy(history.example)
    batch = fetch(indices)
    if history.shapes is None:
        history.shapes, history.rows = shapes_of(batch), len(indices)
        history.example = copy.deepcopy(batch) if _has_only_tensors(batch) else None
    if len(indices) == history.rows:
        history.batches += 1
        history.example = history.example if shapes_of(batch) == history.shapes else None
    return batch


def _has_only_tensors(batch: Any) -> bool:
    """Text may still be tokenised, and a copy of a batch that is on a GPU would take room there."""
    if isinstance(batch, Mapping | list | tuple):
        return bool(batch) and all(map(_has_only_tensors, batch.values() if isinstance(batch, Mapping) else batch))
    return isinstance(batch, torch.Tensor) and not batch.is_cuda and batch.grad_fn is None
