"""The host memory of objects that are not tensors. It runs no code of the user's."""

import gc
import io
import itertools
import sys
import types
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from gpumagic.internals import tensors
from gpumagic.retention import object_layout
from gpumagic.retention.object_layout import ATOMS, PLAIN

SAMPLE = 64
_DEEPEST = 4
_MOST_FIGURE_OBJECTS = 30_000
_NOT_OWNED = (type, types.ModuleType, types.FunctionType, types.CodeType)


class Buffer(NamedTuple):
    noun: str
    size: int
    address: int = 0


Reader = Callable[[Any], Buffer | None]


def reader_for(kind: type) -> Reader | None:
    """For a class whose objects have a buffer that the garbage collector does not see."""
    numpy, package, name = sys.modules.get("numpy"), object_layout.package_of(kind), object_layout.name_of(kind)
    if numpy and issubclass(kind, numpy.ndarray):
        return _array
    if name == "ImagingCore":
        return _image
    if package == "pyarrow" and name == "ChunkedArray":  # The text columns of pandas.
        return lambda column: Buffer("Arrow column", _arrow_bytes(column))
    if package == "pyarrow" and name == "Table":  # Those of Hugging Face's data sets.
        return lambda table: Buffer("Arrow table", sum(map(_arrow_bytes, table.columns)))
    if package == "polars" and name in ("DataFrame", "Series"):
        return lambda table: Buffer("data frame", int(table.estimated_size()))
    return (lambda file: Buffer("bytes object", sys.getsizeof(file))) if kind is io.BytesIO else None


def _array(array: Any) -> Buffer | None:
    """None where the bytes belong to another array, a tensor or a file."""
    kind: Any = sys.modules["numpy"].ndarray
    base = kind.base.__get__(array)
    if type(base) is memoryview:
        base = base.obj
    is_borrowed = issubclass(type(base), kind) or object_layout.name_of(type(base)) == "mmap" or tensors.is_tensor(base)
    if is_borrowed:
        return None
    size = kind.nbytes.__get__(array)
    if kind.dtype.__get__(array).kind == "O":
        entries = kind.flat.__get__(array)
        size += sampled_bytes(list(entries[:: _stride(len(entries))]), len(entries))
    # Only a large one is worth comparing with the tensors that may have borrowed it.
    return Buffer("NumPy array", size, kind.__array_interface__.__get__(array)["data"][0] if size > 4096 else 0)


def _arrow_bytes(column: Any) -> int:
    """None of a column that lies in a mapped file, which is read-only."""
    buffer = next(filter(None, column.chunk(0).buffers()), None) if column.num_chunks else None
    while buffer is not None and buffer.parent is not None:
        buffer = buffer.parent
    return column.get_total_buffer_size() if buffer is not None and buffer.is_mutable else 0


def _image(core: Any) -> Buffer:
    """Pillow pads the pixels of every mode with several bands to four bytes."""
    if core.mode in ("1", "L", "P"):
        depth = 1
    elif core.mode.startswith("I;16"):
        depth = 2
    else:
        depth = 4
    return Buffer("image", core.size[0] * core.size[1] * depth)


def _stride(length: int) -> int:
    return length // SAMPLE | 1  # An odd step does not fall in with pairs.


def sample_of(container: Any, base: Any) -> tuple[list[object], int]:
    """Some of the entries, and how many there are. `base` is the built-in class whose methods read it."""
    length = base.__len__(container)
    if base is list or base is tuple:
        return list(base.__getitem__(container, slice(None, None, _stride(length)))), length
    entries = dict.values(container) if base is dict else base.__iter__(container)
    return list(itertools.islice(entries, 0, 256 * SAMPLE, _stride(min(length, 256 * SAMPLE)))), length


def sampled_bytes(
    sample: list[object], length: int, counted: Container[int] = (), depth: int = 0, whole: bool = False
) -> int:
    """Of `length` entries like these, without the objects whose ids are `counted`.

    An object counts in equal parts for all who refer to it, so that a shared one is not counted twice. With
    `whole`, each entry counts in full.
    """
    if not sample or depth > _DEEPEST:
        return 0
    repeats: dict[int, int] = {}
    for key in map(id, sample):
        repeats[key] = repeats.get(key, 0) + 1
    sample.append(object())  # Its count is what our own references add up to.
    *counts, ours = map(sys.getrefcount, sample)
    sample.pop()
    total = sum(
        _deep_bytes(entry, counted, depth)
        / (repeats[id(entry)] if whole else max(1, count - ours - repeats[id(entry)] + 1))
        for entry, count in zip(sample, counts, strict=True)
        if id(entry) not in counted
    )
    return int(total * length / len(sample))


def _deep_bytes(value: Any, counted: Container[int], depth: int) -> int:
    kind = type(value)
    if id(kind) in ATOMS:
        return sys.getsizeof(value)
    if id(kind) in PLAIN:
        return sys.getsizeof(value) + sampled_bytes(*sample_of(value, kind), counted, depth + 1)
    if reader := reader_for(kind):
        return buffer.size if (buffer := reader(value)) else 0
    if issubclass(kind, _NOT_OWNED) or tensors.is_tensor(value):
        return 0
    parts = gc.get_referents(value)[:SAMPLE]
    return object.__sizeof__(value) + sampled_bytes(parts, len(parts), counted, depth + 1)


def figure_bytes(figures: Sequence[Any]) -> int:
    """Their artists, arrays and drawn pixels. Of many figures, some are measured."""
    sample, seen = figures[:: len(figures) // 6 + 1], set(map(id, figures))
    return sum(_figure(figure, seen) for figure in sample) * len(figures) // len(sample)


def _figure(figure: Any, seen: set[int]) -> int:
    pending, total = [figure], 0
    for value in itertools.islice(pending, _MOST_FIGURE_OBJECTS):
        kind = type(value)
        if reader_for(kind) is _array:
            if buffer := _array(value):
                total += buffer.size
            parts = [sys.modules["numpy"].ndarray.base.__get__(value)]
        elif id(kind) in ATOMS or id(kind) in PLAIN or object_layout.package_of(kind) == "matplotlib":
            total += sys.getsizeof(value)
            parts = gc.get_referents(value)
            if object_layout.name_of(kind) == "RendererAgg" and "width" in getattr(value, "__dict__", ()):
                total += 4 * int(value.width * value.height)
        else:
            continue
        pending += (part for part in parts if id(part) not in seen)
        seen.update(map(id, parts))
    return total
