"""Import libraries faster in the simulation's child."""

import sys
from collections.abc import Callable
from typing import Any

from gpumagic.internals.collector import collector_paused


def speed_up_imports(on_import: Callable[[str, object], None]) -> None:
    """For good, so only in the simulation's child. Tracing and collecting double a large import's time."""
    machinery: Any = sys.modules["_frozen_importlib"]
    load = machinery._find_and_load

    def load_quickly(name: str, *args: Any) -> Any:
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            with collector_paused():
                is_new, module = name not in sys.modules, load(name, *args)
                if is_new:
                    on_import(name, module)
                return module
        finally:
            sys.settrace(tracer)

    machinery._find_and_load = load_quickly
