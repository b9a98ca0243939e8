"""Triton's kernels in a simulation. A kernel writes into tensors that its caller made, so it need not run."""

from collections.abc import Callable
from typing import Any

from gpumagic.dryrun.tensor import Simulated, memory_of
from gpumagic.internals.on_import import wrap_on_import


def prepare_simulation() -> None:
    wrap_on_import("triton.runtime.jit", "JITFunction.run", _skipped)
    wrap_on_import("triton.runtime.autotuner", "Autotuner.run", _skipped)
    wrap_on_import("triton.runtime.autotuner", "Autotuner.__init__", _without_benchmarks)


def _skipped(_: Callable[..., Any]) -> Callable[..., None]:
    def launch(*args: Any, **kwargs: Any) -> None:
        for tensor in (each for each in (*args, *kwargs.values()) if isinstance(each, Simulated)):
            if tensor.is_floating_point():  # It may have been written. Indices and masks seldom are.
                memory_of(tensor).values = None

    return launch


def _without_benchmarks(initialise: Callable[..., None]) -> Callable[..., None]:
    """Asking for the default benchmark starts the GPU's driver."""
    return lambda *args, **kwargs: initialise(*args, **kwargs | {"do_bench": lambda *_, **__: 0})
