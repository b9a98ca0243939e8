"""Weights in a checkpoint are known by their place in the file. To read them would fill the RAM in every trial."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from gpumagic.dryrun.files.overlay import Overlay
from gpumagic.internals.patches import replace


class _File(NamedTuple):
    name: str
    start: int
    end: int
    written: set[int]
    """The addresses of the storages in it that no longer have what the file has."""


_files = WeakKeyDictionary[torch.UntypedStorage, _File]()
_own_files = itertools.count()


def install(overlay: Overlay) -> None:
    """Both safetensors and `torch.load` map a file with this function."""
    noting = functools.partial(_map, overlay, torch.UntypedStorage.from_file)
    replace(torch.UntypedStorage, from_file=staticmethod(noting))


def _map(overlay: Overlay, from_file: Callable[..., Any], filename: str, *args: Any, **kwargs: Any) -> Any:
    with overlay.direct():
        real = overlay.real(filename)
        file = overlay.for_reading(real) if real else filename
    storage = from_file(file, *args, **kwargs)
    # A file that the cell wrote may be written again, and its name may be random.
    name = file if file == real else f"file {next(_own_files)}"
    _files[storage] = _File(name, storage.data_ptr(), storage.data_ptr() + storage.nbytes(), set())
    return storage


def _file_of(tensor: torch.Tensor) -> _File | None:
    if tensor.layout != torch.strided:
        return None
    return next((file for file in _files.values() if file.start <= tensor.data_ptr() < file.end), None)


def note_written(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if file := _file_of(tensor):
            file.written.add(tensor.untyped_storage().data_ptr())


def place_of(tensor: torch.Tensor) -> tuple[str, int] | None:
    """The file that has the tensor's values, and where they start."""
    file = _file_of(tensor)
    if file is None or tensor.untyped_storage().data_ptr() in file.written:
        return None
    return file.name, tensor.data_ptr() - file.start
