"""What Accelerate, and so every trainer that is built on it, needs in a simulation."""

from typing import Any

from gpumagic.internals.on_import import wrap_on_import
from gpumagic.libraries.running import is_a


def reduce(value: Any) -> tuple[Any, ...] | None:
    """Its wrappers refuse to be pickled, and its states live in their classes."""
    if is_a(value, "accelerate", "ConvertOutputsToFp32"):
        return type(value), (value.model_forward,)
    if is_a(value, "accelerate", "PartialState", "AcceleratorState", "GradientState"):
        return _sharing_state, (type(value),), dict(vars(value))
    return None


def prepare_simulation() -> None:
    """It would ask `nvidia-smi` about the real GPUs."""
    wrap_on_import("accelerate.utils.environment", "get_gpu_info", lambda _: lambda: ([], 0))


def _sharing_state(kind: Any) -> Any:
    state = object.__new__(kind)
    state.__dict__ = kind._shared_state
    return state
