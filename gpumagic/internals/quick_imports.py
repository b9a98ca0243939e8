"""Import libraries faster in the simulation's child."""

import sys
from typing import Any

from gpumagic.internals.collector import collector_paused


def speed_up_imports() -> None:
    """For good, so only in the simulation's child. Tracing and collecting double a large import's time."""
    machinery: Any = sys.modules["_frozen_importlib"]
    load = machinery._find_and_load

    def load_quickly(*args: Any) -> Any:
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            with collector_paused():
                return load(*args)
        finally:
            sys.settrace(tracer)

    machinery._find_and_load = load_quickly
