"""The three other ways to run a module's `forward`: elsewhere, saving elsewhere, and twice."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.checkpoint import checkpoint

from gpumagic.control.freeze import running_stats
from gpumagic.internals import modules, tensors

Call = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Offload:
    device: torch.device
    home: torch.device | None
    """Where its weights were. None for a module without any."""
    keep_output: bool = False


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild nested tuples, lists, mappings and dataclasses with `function` of each tensor in them."""
    if isinstance(value, torch.Tensor | _Slot):
        return function(value)
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
        return PackedSequence(function(value.data), value.batch_sizes, *map_tensors(function, tuple(value[2:])))
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        items = [map_tensors(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_tensors(function, item)
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_tensors(function, getattr(value, field.name)))
        return record
    return value


def elsewhere(module: nn.Module, offload: Offload, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Backward runs where forward ran, so moving the inputs moves both."""
    device = offload.device
    origins: list[torch.device] = []
    moved: dict[int, torch.Tensor] = {}  # Attention checks whether its query is its key.
    # A card's autocast does not reach the CPU, where half-precision inputs would meet full-precision weights.
    widens = device.type == "cpu" and torch.is_autocast_enabled("cuda")
    dtype = (
        next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32)
        if widens
        else None
    )

    def bring(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in moved:
            origins.extend([tensor.device] if tensor.device != device else [])
            is_half = tensor.dtype in (torch.float16, torch.bfloat16)
            moved[id(tensor)] = tensor.to(device).to(dtype) if dtype and is_half else tensor.to(device)
        return moved[id(tensor)]

    args, kwargs = map_tensors(bring, (args, kwargs))
    output = call(*args, **kwargs)
    origin = next((each for each in origins if each.type != "cpu"), offload.home or next(iter(origins), None))
    return output if offload.keep_output or origin is None else map_tensors(lambda tensor: tensor.to(origin), output)


def saving_on(device: torch.device, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    def pack(tensor: torch.Tensor) -> tuple[torch.device, torch.Tensor]:
        # A weight stays on its card whatever is saved, so a copy would only cost time.
        is_weight = tensors.is_parameter(tensor if tensor._base is None else tensor._base)
        return tensor.device, tensor.detach() if is_weight or tensor.device.type == "cpu" else tensor.detach().to(
            device
        )

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0])):
        return call(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class _Slot:
    index: int


def recomputed(module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    caches = {id(value) for value in (*args, *kwargs.values()) if _is_attention_cache(value)}
    if not torch.is_grad_enabled() or (caches and not module.training):
        return call(*args, **kwargs)
    if caches:  # A second run would append to it again. Transformers drops it under its own checkpointing too.
        args = tuple(None if id(value) in caches else value for value in args)
        kwargs = {name: None if id(value) in caches else value for name, value in kwargs.items()}
    if torch.compiler.is_compiling():
        return checkpoint(call, *args, use_reentrant=False, **kwargs)
    # `checkpoint` sees only tensors that are its own arguments, and needs them to restore the card's random state.
    inputs: dict[int, tuple[_Slot, torch.Tensor]] = {}
    shape = map_tensors(lambda tensor: inputs.setdefault(id(tensor), (_Slot(len(inputs)), tensor))[0], (args, kwargs))
    members = list(module.modules())
    overwrites = getattr(next(member for member in members if not modules.children(member)), "inplace", False)
    before = [
        (member, _copies(member)) for member in members if member.training and running_stats.has_statistics(member)
    ]
    has_run = False

    def run(*given: torch.Tensor) -> Any:
        nonlocal has_run
        own_args, own_kwargs = map_tensors(
            lambda slot: given[slot.index].clone() if overwrites else given[slot.index], shape
        )
        with _scratch_buffers(before if has_run else []):
            has_run = True
            return call(*own_args, **own_kwargs)

    return checkpoint(run, *(tensor for _, tensor in inputs.values()), use_reentrant=False)


def _is_attention_cache(value: object) -> bool:
    return any(base.__name__ == "Cache" and base.__module__.startswith("transformers") for base in type(value).__mro__)


def _copies(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: buffer.clone() for name, buffer in modules.table(module, "_buffers")}


@contextmanager
def _scratch_buffers(before: list[tuple[nn.Module, dict[str, torch.Tensor]]]) -> Iterator[None]:
    """The second run starts from the statistics that the first did, and its updates are thrown away."""
    real = [dict(modules.buffers(module)) for module, _ in before]
    for module, copies in before:
        modules.buffers(module).update({name: kept.clone() for name, kept in copies.items()})
    try:
        yield
    finally:
        for (module, _), buffers in zip(before, real, strict=True):
            modules.buffers(module).update(buffers)
