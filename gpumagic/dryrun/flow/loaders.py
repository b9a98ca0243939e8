"""A `DataLoader` runs in this process. It stops loading once its batches are known to be all alike."""

import copy
import weakref
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from gpumagic.dryrun.flow import expressions
from gpumagic.dryrun.flow.repeats import Shapes, shapes_of
from gpumagic.dryrun.world import world
from gpumagic.internals import dispatch
from gpumagic.internals.dispatch import tensors_in
from gpumagic.internals.patches import replace

_FEWEST_BATCHES = 4
_MOST_ROWS, _MOST_BYTES = 100_000, 1 << 30
"""After so many of one shape, the rest are assumed to have it too."""
_CROPS = ("CenterCrop", "RandomCrop", "RandomResizedCrop")
_KEEP_THE_SIZE = (
    "To",
    "Normalize",
    "Flip",
    "ColorJitter",
    "Grayscale",
    "Augment",
    "Erasing",
    "Blur",
    "Dtype",
    "Affine",
)


@dataclass
class _History:
    """What one loader has made. `example` is a copy of its first batch, for as long as the others are like it."""

    rows: int
    place: str
    is_fixed: bool
    """Whether its shapes are fixed by construction."""
    read: set[Any] = field(default_factory=set)
    shapes: set[Shapes] = field(default_factory=set)
    batches: int = 0
    bytes: int = 0
    example: Any = None
    example_rows: int = 0
    read_on: Callable[[], None] | None = None
    """For a shuffled loader: load the rows that no batch has had. The real run may draw those."""

    @property
    def is_seen(self) -> bool:
        return self.is_fixed or len(self.read) >= self.rows

    @property
    def has_read_enough(self) -> bool:
        return self.is_seen or len(self.read) >= _MOST_ROWS or self.bytes >= _MOST_BYTES

    def assume_the_rest(self) -> None:
        if not self.is_seen:
            read = f"{len(self.read):,} of its {self.rows:,} rows"
            world.assume(f"no batch of the loader on {self.place} is larger than those that were made of {read}")


_histories: weakref.WeakKeyDictionary[DataLoader[Any], _History] = weakref.WeakKeyDictionary()
_shuffled: list[_History] = []


def install() -> None:
    iterate = DataLoader.__iter__

    def in_this_process(loader: DataLoader[Any]) -> Any:
        vars(loader).update(persistent_workers=False, pin_memory=False)
        is_indexed = not isinstance(loader.dataset, IterableDataset)
        rows = len(loader.dataset) if is_indexed and isinstance(loader.dataset, Sized) else None
        world.loaders.add((loader.batch_size or getattr(loader.batch_sampler, "batch_size", None), rows))
        batches = iterate(loader)
        if loader.batch_sampler is not None and rows:
            dispatch.wrap_fetching(batches, lambda fetch: _fetching(loader, rows, fetch))
        return batches

    dispatch.load_without_workers()
    replace(DataLoader, __iter__=in_this_process)


def check_unread_rows() -> None:
    """At the end of the cell, when the GPUs have been read."""
    for history in _shuffled:
        if history.read_on and not history.is_seen:
            history.read_on()


def _fetching(loader: DataLoader[Any], rows: int, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    is_stacked = loader.collate_fn is default_collate
    if is_stacked and (take := _taking_at_once(loader.dataset)):
        return take
    if loader not in _histories:
        sampled = getattr(loader.sampler, "indices", None)
        is_fixed = is_stacked and _ends_in_fixed_size(loader.dataset)
        history = _histories[loader] = _History(
            len(set(sampled)) if sampled is not None else rows, world.place(), is_fixed
        )
        if not isinstance(getattr(loader.batch_sampler, "sampler", None), SequentialSampler):
            history.read_on = lambda: _read_on(history, fetch, range(rows) if sampled is None else sampled)
            _shuffled.append(history)
    history = _histories[loader]
    return lambda indices: _fetched(history, fetch, indices)


def _taking_at_once(dataset: Any) -> Callable[[Any], Any] | None:
    """Rows of tensors are quick to take together, and keep their real values."""
    if type(dataset) is Subset and (take := _taking_at_once(dataset.dataset)):
        return lambda indices: take([int(dataset.indices[index]) for index in indices])
    if type(dataset) is TensorDataset:
        return lambda indices: [tensor[_as_index(indices)] for tensor in dataset.tensors]
    return (lambda indices: dataset[_as_index(indices)]) if isinstance(dataset, torch.Tensor) else None


def _as_index(indices: Any) -> torch.Tensor:
    return torch.tensor(list(map(int, indices)), device="cpu")


def _ends_in_fixed_size(dataset: Any) -> bool:
    """For torchvision's data sets and transforms, whose code is known."""
    if isinstance(dataset, Subset | ConcatDataset):
        parts = dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset.dataset]
        return len(parts) == 1 and _ends_in_fixed_size(parts[0])
    transform = getattr(dataset, "transform", None)
    for step in reversed(getattr(transform, "transforms", [transform] if transform else [])):
        name, size = type(step).__name__, getattr(step, "size", None)
        if not type(step).__module__.startswith("torchvision."):
            return False
        if name in _CROPS or (name == "Resize" and isinstance(size, tuple | list) and len(size) == 2):
            return True
        if name != "Resize" and not any(word in name for word in _KEEP_THE_SIZE):
            return False
    is_one_array = hasattr(getattr(dataset, "data", None), "shape")
    return is_one_array and type(dataset).__module__.startswith("torchvision.")


def _fetched(history: _History, fetch: Callable[[Any], Any], indices: Any) -> Any:
    is_like_example = history.example is not None and len(indices) == history.example_rows
    if world.may_skip and is_like_example and history.batches >= _FEWEST_BATCHES and history.has_read_enough:
        history.assume_the_rest()
        return copy.deepcopy(history.example)
    with expressions.unheard():
        batch = fetch(indices)
    shapes = shapes_of(batch)
    if not history.batches and _has_only_tensors(batch):
        history.example, history.example_rows = copy.deepcopy(batch), len(indices)
    elif is_like_example and shapes not in history.shapes:
        history.example = None
    _count(history, batch, indices)
    history.shapes.add(shapes)
    return batch


def _count(history: _History, batch: Any, indices: Any) -> None:
    history.batches += 1
    history.bytes += sum(tensor.nbytes for tensor in tensors_in(dict(batch) if isinstance(batch, Mapping) else batch))
    history.read.update(int(index) if isinstance(index, torch.Tensor) else index for index in indices)


def _read_on(history: _History, fetch: Callable[[Any], Any], rows: Any) -> None:
    unread = [row for row in rows if row not in history.read]
    size = max(1, len(history.read) // max(1, history.batches))
    for start in range(0, len(unread) if history.batches else 0, size):
        if history.has_read_enough:
            history.assume_the_rest()
            return
        batch = fetch(indices := unread[start : start + size])
        if not any(seen.covers(shapes_of(batch)) for seen in history.shapes):
            world.assume(f"the shuffled loader on {history.place} draws none of its larger batches")
            return
        _count(history, batch, indices)


def _has_only_tensors(batch: Any) -> bool:
    """Text may still be tokenised, and a copy of a batch that is on a GPU would take room there."""
    if isinstance(batch, Mapping | list | tuple):
        return bool(batch) and all(map(_has_only_tensors, batch.values() if isinstance(batch, Mapping) else batch))
    return isinstance(batch, torch.Tensor) and not batch.is_cuda and batch.grad_fn is None
