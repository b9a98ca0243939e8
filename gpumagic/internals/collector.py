"""Pause the garbage collector, or be told when it runs."""

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def collection_callback(calls: Iterator[object]) -> Callable[[str, Any], object]:
    """A callback for `gc.callbacks` that advances `calls` twice, so four times per collection.

    It is made of built-ins alone, because a KeyboardInterrupt that lands in a Python callback there is swallowed.
    """
    return functools.partial(max, key=functools.partial(next, map(bool, calls)))
