"""Let a simulation skip the steps of a trainer's loop that repeat earlier ones."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch

from gpumagic.control.offload_recompute.containers import map_tensors, tensors_in
from gpumagic.dryrun.flow.repeats import Repeats, mode_of, shapes_of
from gpumagic.dryrun.gpu.tensor import for_real, meta_like

Step = Callable[..., Any]


def answered_from_memory(what: str, model_of: Callable[[Any], Any], batch_at: int) -> Callable[[Step], Step]:
    """For a method that takes a batch and returns tensors. A repeat gets new tensors like those of the largest."""
    histories: weakref.WeakKeyDictionary[Any, tuple[Repeats, dict[Any, Any]]] = weakref.WeakKeyDictionary()

    def wrap(step: Step) -> Step:
        def call(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) <= batch_at:
                return step(owner, *args, **kwargs)
            repeats, answers = histories.setdefault(owner, (Repeats(what), {}))
            shapes = shapes_of(args[batch_at])
            key = (
                mode_of(model_of(owner)),
                shapes.sizes[:1],
                *(argument for argument in args if type(argument) is bool),
            )
            if repeats.can_skip(key, shapes, key not in answers):
                return answers[key][1]()
            result = step(owner, *args, **kwargs)
            repeats.finish(_kept_apart_from(result, repeats))
            if sum(shapes.sizes) >= answers.get(key, (0,))[0]:
                answers[key] = (sum(shapes.sizes), _maker_of(result))
            return result

        return call

    return wrap


def _kept_apart_from(result: Any, repeats: Repeats) -> int:
    """What the caller keeps of the result, it keeps of a skipped step's too."""
    blocks = (math.ceil(tensor.untyped_storage().nbytes() / 512) * 512 for tensor in tensors_in(result))
    return repeats.growth() - sum(blocks)


def _maker_of(result: Any) -> Callable[[], Any]:
    """It keeps no memory alive."""
    devices: dict[int, torch.device] = {}

    def hollow(tensor: torch.Tensor) -> torch.Tensor:
        device = tensor.device
        with for_real():
            devices[id(empty := meta_like(tensor))] = device
        return empty

    form = map_tensors(hollow, result)
    return lambda: map_tensors(
        lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype, device=devices[id(tensor)]), form
    )
