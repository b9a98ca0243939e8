"""Send a notebook's `functools.lru_cache` functions, which pickle would send by their name alone."""

import functools
import weakref
from typing import Any

from gpumagic.retention import object_layout


def reduce_cache(value: Any) -> tuple[Any, ...] | None:
    if not object_layout.is_cache(type(value)) or value.__module__ != "__main__":
        return None
    parts = [part for part in object_layout.parts(value) if part is not vars(value) and part is not value.__wrapped__]
    entries = [entry for part in parts for entry in (part.values() if type(part) is dict else [part])]
    results = [entry for entry in entries if not isinstance(entry, type) and type(entry).__module__ != "functools"]
    return _rebuild, (value.__wrapped__, value.cache_parameters(), results)


def _rebuild(function: Any, parameters: dict[str, Any], results: list[object]) -> Any:
    """A cache cannot be filled from outside. The earlier results only take room, until it is cleared or replaced."""
    cached: Any = functools.lru_cache(**parameters)(function)
    cached.earlier_results = results
    cached.cache_clear = functools.partial(_clear, weakref.ref(cached))
    return cached


def _clear(reference: Any) -> None:
    cached = reference()
    cached.earlier_results.clear()
    type(cached).cache_clear(cached)
