"""Count what each operator costs, so that two versions of a cell can be compared."""

import functools
import importlib
from typing import Any

from gpumagic.dryrun.gpu.tensor import Simulated, memory_of
from gpumagic.dryrun.world import HOST, world
from gpumagic.internals.dispatch import tensors_in


def count(operator: Any, args: Any, kwargs: Any, inputs: list[Any], results: Any) -> None:
    work, outputs, formula = world.work, tensors_in(results), _formulas().get(operator.overloadpacket)
    gpus = {memory_of(each).gpu if isinstance(each, Simulated) else HOST for each in (*inputs, *outputs) if each.dim()}
    if len(gpus) > 1:
        work.copied += sum(each.nbytes for each in outputs)
    elif HOST in gpus:
        work.touched_on_cpu += sum(each.nbytes for each in (*inputs, *outputs) if isinstance(each, Simulated))
        if formula:
            work.arithmetic_on_cpu += formula(*args, **kwargs, out_val=results)
    else:
        work.touched += sum(each.nbytes for each in (*inputs, *outputs))
        if formula:
            work.arithmetic += formula(*args, **kwargs, out_val=results)
    work.operators, work.host_peak = work.operators + 1, max(work.host_peak, world.host_bytes)


@functools.cache
def _formulas() -> dict[Any, Any]:
    """Imported late, since it brings Triton along."""
    return dict(importlib.import_module("torch.utils.flop_counter").flop_registry)
