"""The Python objects in a data set, which each of a loader's workers ends up with a copy of."""

import sys
from collections.abc import Iterator
from typing import Any

from gpumagic.record.trace import DataObjects
from gpumagic.retention import object_layout, object_sizes

_MANY, _FEW, _DEEPEST, _MOST_OBJECTS = 500, 16, 6, 2000


def largest_container(dataset: object) -> DataObjects | None:
    """It looks through wrappers, such as `Subset`, and only samples the entries."""
    shapes, seen = object_layout.ClassShapes(), {id(dataset)}
    pending: list[tuple[str, Any, int]] = [(object_layout.name_of(type(dataset)), dataset, 0)]
    found = []
    for path, value, depth in pending:
        shape = shapes.of(type(value))
        sample, length = _sample(value, shape)
        if length >= _MANY:
            kind = object_layout.name_of(type(sample[0]))
            found.append(DataObjects(path, length, kind, object_sizes.sampled_bytes(sample, length, whole=True)))
        elif depth < _DEEPEST and len(pending) < _MOST_OBJECTS:
            for inner, part in _parts(path, value, shape, sample[:_FEW]):
                if id(part) not in seen:
                    pending.append((inner, part, depth + 1))
                seen.add(id(part))
    return max(found, key=lambda container: container.bytes, default=None)


def _sample(value: Any, shape: object_layout.Shape) -> tuple[list[object], int]:
    if shape.form is object_layout.Form.ARRAY and (plain := sys.modules["numpy"].ndarray.view(value)).dtype.kind == "O":
        return list(plain.flat[:: plain.size // object_sizes.SAMPLE + 1]), plain.size
    return object_sizes.sample_of(value, shape.base) if shape.base else ([], 0)


def _parts(path: str, value: Any, shape: object_layout.Shape, entries: list[object]) -> Iterator[tuple[str, object]]:
    yield from ((path, entry) for entry in entries)
    if object_layout.package_of(shape.kind) == "pandas":
        yield from ((path, part) for part in object_layout.parts(value))
    elif shape.form is object_layout.Form.INSTANCE:
        yield from (
            (f"{object_layout.name_of(shape.kind)}.{name}", part)
            for name, part in object_layout.attributes(value, shape)
        )
