"""Count what each operator costs, so that two versions of a cell can be compared."""

import functools
import importlib
from typing import Any

from gpumagic.dryrun.gpu.tensor import Simulated, memory_of
from gpumagic.dryrun.world import HOST, world
from gpumagic.internals.dispatch import tensors_in


def count(operator: Any, args: Any, kwargs: Any, inputs: list[Any], results: Any) -> None:
    work, outputs, formula = world.work, tensors_in(results), _formulas().get(operator.overloadpacket)
    gpus = {
        memory_of(tensor).gpu if isinstance(tensor, Simulated) else HOST
        for tensor in (*inputs, *outputs)
        if tensor.dim()
    }
    if len(gpus) > 1:
        work.copied += sum(output.nbytes for output in outputs)
    elif HOST in gpus:
        work.touched_on_cpu += sum(tensor.nbytes for tensor in (*inputs, *outputs) if isinstance(tensor, Simulated))
        if formula:
            work.arithmetic_on_cpu += formula(*args, **kwargs, out_val=results)
    else:
        work.touched += sum(tensor.nbytes for tensor in (*inputs, *outputs))
        if formula:
            work.arithmetic += formula(*args, **kwargs, out_val=results)
    work.operators, work.host_peak = work.operators + 1, max(work.host_peak, world.host_bytes)


@functools.cache
def _formulas() -> dict[Any, Any]:
    """Imported late, since it brings Triton along."""
    return dict(importlib.import_module("torch.utils.flop_counter").flop_registry)
