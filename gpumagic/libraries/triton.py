"""Triton's kernels in a simulation. A kernel writes into tensors that its caller made, so it need not run."""

from collections.abc import Callable
from typing import Any

from gpumagic.dryrun.gpu.tensor import Simulated
from gpumagic.dryrun.proof import numbering
from gpumagic.dryrun.world import world
from gpumagic.internals.on_import import wrap_on_import


def prepare_simulation() -> None:
    wrap_on_import("triton.runtime.jit", "JITFunction.run", _skipped)
    wrap_on_import("triton.runtime.autotuner", "Autotuner.run", _skipped)
    wrap_on_import("triton.runtime.autotuner", "Autotuner.__init__", _without_benchmarks)


def _skipped(_: Callable[..., Any]) -> Callable[..., None]:
    def launch(*args: Any, **kwargs: Any) -> None:
        given = [tensor for tensor in (*args, *kwargs.values()) if isinstance(tensor, Simulated)]
        written = [tensor for tensor in given if tensor.is_floating_point()]  # Indices and masks seldom are.
        numbering.overwrite(hash(tuple(map(numbering.number_of, given))) if world.is_numbered else 0, written)

    return launch


def _without_benchmarks(initialise: Callable[..., None]) -> Callable[..., None]:
    """Asking for the default benchmark starts the GPU's driver."""
    return lambda *args, **kwargs: initialise(*args, **kwargs | {"do_bench": lambda *_, **__: 0})
