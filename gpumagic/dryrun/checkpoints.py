"""`torch.save` and `torch.load`. Saving writes nothing, but the cell can load what it saved."""

import os
from typing import Any

import torch

from gpumagic.control.offload_recompute.containers import map_tensors
from gpumagic.dryrun.files.python_calls import name_of
from gpumagic.dryrun.tensor import for_real
from gpumagic.dryrun.world import HOST, world
from gpumagic.internals.patches import replace

_real_load = torch.load
_saved: dict[object, tuple[Any, dict[int, str]]] = {}
"""By file: the value with its tensors on the host, and where each of them was."""


def install() -> None:
    for owner in (torch, torch.serialization):
        replace(owner, save=_save, load=_load)


def _key(file: Any) -> object:
    path = getattr(file, "name", file) if hasattr(file, "read") else file
    return os.path.realpath(path) if isinstance(path, str | os.PathLike) else file


def _save(obj: Any, f: Any, *_: Any, **__: Any) -> None:
    world.note(f"Skipped `torch.save` to {name_of(f)}")
    origins: dict[int, str] = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        origins[id(kept := tensor.detach().to("cpu"))] = str(tensor.device)
        return kept

    _saved[_key(f)] = (map_tensors(keep, obj), origins)


def _load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    loaded, origins = _saved.get(_key(f)) or _read(f, *args, **kwargs)

    def place(tensor: torch.Tensor) -> Any:
        wanted = saved = origins.get(id(tensor), "cpu")
        if map_location is not None:
            is_table = isinstance(map_location, dict)
            wanted = map_location.get(saved, saved) if is_table else "cpu" if callable(map_location) else map_location
        return tensor if world.index_of(wanted) == HOST else tensor.to(wanted)

    return map_tensors(place, loaded)


def _read(file: Any, *args: Any, **kwargs: Any) -> tuple[Any, dict[int, str]]:
    """Map the file instead of reading it, where that works."""
    saved_on: dict[int, str] = {}
    origins: dict[int, str] = {}

    def stay(storage: Any, location: str) -> Any:
        saved_on[storage.data_ptr()] = location
        return storage

    with for_real():
        try:
            loaded = _real_load(file, stay, *args, **kwargs | {"mmap": True})
        except (ValueError, RuntimeError):
            loaded = _real_load(file, stay, *args, **kwargs)

    def note(tensor: torch.Tensor) -> torch.Tensor:
        origins[id(tensor)] = saved_on.get(tensor.untyped_storage().data_ptr(), "cpu")
        return tensor

    return map_tensors(note, loaded), origins
