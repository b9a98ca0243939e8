"""Run a module's `forward` on another device, or keep its weights or what it saves there."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gpumagic.control.offload_recompute.containers import map_tensors
from gpumagic.internals import autograd, dispatch, tensors
from gpumagic.internals.host_limit import host_room
from gpumagic.record.units import MiB, size

Call = Callable[..., Any]
_HOST_RESERVE = 512 * MiB


@dataclasses.dataclass(frozen=True)
class Offload:
    device: torch.device
    home: torch.device | None
    """Where its weights were. None for a module without any."""
    keep_output: bool = False
    is_idle: bool = False
    """Whether its weights only wait there, and come back for each call."""


Offload.__module__ = "gpumagic.control.running"  # The name that pickles use.


def elsewhere(module: nn.Module, offload: Offload, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Backward runs where forward ran, so moving the inputs moves both. What it does to them reaches the caller."""
    device = offload.device
    moved: dict[int, torch.Tensor] = {}  # Attention checks whether its query is its key.
    originals: dict[int, tuple[torch.Tensor, int]] = {}
    # A GPU's autocast does not reach the CPU, where half-precision inputs would meet full-precision weights.
    widens = device.type == "cpu" and torch.is_autocast_enabled("cuda")
    floats = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
    dtype = next(floats, torch.float32) if widens else None

    def bring(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in moved:
            is_half = tensor.dtype in (torch.float16, torch.bfloat16)
            twin = moved[id(tensor)] = tensor.to(device).to(dtype) if dtype and is_half else tensor.to(device)
            originals[id(twin)] = (tensor, tensors.version(twin))
        return moved[id(tensor)]

    def send_back(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in originals:
            moved[id(tensor)] = tensor  # So that no other takes its id.
            originals[id(tensor)] = (tensor if offload.keep_output or home is None else tensor.to(home), -1)
        return originals[id(tensor)][0]

    lent: dict[int, Any] = {}
    home = offload.home
    try:
        args = map_tensors(bring, args, lent)
        kwargs = {key: map_tensors(bring, kwargs[key], lent) for key in kwargs}
        origins = [tensor.device for tensor, _ in originals.values() if tensor.device != device]
        home = next((device for device in origins if device.type != "cpu"), home or next(iter(origins), None))
        output = call(*args, **kwargs)
        for twin in moved.values():
            original, version = originals[id(twin)]
            if twin is not original and tensors.version(twin) != version:
                original.copy_(twin)
        return output if offload.keep_output else map_tensors(send_back, output)
    finally:
        map_tensors(send_back, tuple(lent.values()), {})


def visiting(module: nn.Module, offload: Offload, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """For the length of the call, copies on the GPU stand in for the weights. Gradients flow back through them."""
    devices = (tensor.device for tensor in dispatch.tensors_in((args, kwargs)) if tensor.device != offload.device)
    if (device := next(devices, None)) is None:
        if (device := offload.home) is None:
            return call(*args, **kwargs)
        # The caller may have asked the weights where to put its input.
        args, kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
    tables = [vars(part)[name] for part in module.modules() for name in ("_parameters", "_buffers")]
    waiting = [(table, key, tensor) for table in tables for key, tensor in table.items() if tensor is not None]
    copies = {id(tensor): tensor.to(device) for _, _, tensor in waiting}
    try:
        for table, key, held in waiting:
            table[key] = copies[id(held)]
        return call(*args, **kwargs)
    finally:
        for table, key, held in waiting:
            visitor, table[key] = table[key], held
            if visitor is not copies[id(held)]:
                table[key] = None if visitor is None else visitor.to(offload.device)
            elif tensors.version(visitor) or (module.training and not tensors.is_parameter(held)):
                held.data.copy_(visitor.detach())  # Statistics change without a new version.
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase):
                layer._init_flat_weights()  # It keeps a list of its own.


def check_host_has_room(needed: int, what: str) -> int:
    """Returns how much is to spare after that. The system would kill the process, and not raise an error."""
    left = host_room()[1]
    if needed + _HOST_RESERVE > left:
        raise RuntimeError(
            f"The host has {size(left)} free, which is too little for {size(needed)} more of {what}. Undo that with "
            "`%offload --undo`, and use `%recompute` or a smaller batch."
        )
    return left - needed - _HOST_RESERVE


def saving_on(name: str, device: torch.device, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    waiting: list[tuple[int, list[Any]]] = []
    unchecked, allowed = 0, _HOST_RESERVE // 8

    def move(before_node: float) -> None:
        """Only once its operator has run: `rrelu` saves a tensor first, and fills it then."""
        nonlocal unchecked, allowed
        while waiting and waiting[0][0] < before_node:
            tensor, _, version = packed = waiting.pop(0)[1]
            unchecked += tensors.element_bytes(tensor)
            if device.type == "cpu" and unchecked > allowed:
                spare = check_host_has_room(unchecked, f"what {name} saves for backward")
                unchecked, allowed = 0, max(spare // 8, _HOST_RESERVE // 8)  # Other processes may take some too.
            if tensors.version(tensor) == version:
                packed[::2] = tensor.to(device), None

    def pack(tensor: torch.Tensor) -> list[Any]:
        move(node := autograd.next_node_number())
        packed = [tensor.detach(), tensor.device, tensors.version(tensor)]
        # A weight stays on its GPU whatever is saved, so a copy would only cost time.
        if not tensors.is_weight(tensor) and tensor.device.type != "cpu" and tensor.device != device:
            waiting.append((node, packed))
        return packed

    def unpack(packed: list[Any]) -> Any:
        tensor, origin, version = packed
        if version not in (None, tensors.version(tensor)):  # Autograd makes this check only where there are no hooks.
            raise RuntimeError(f"A tensor that {name} saved for backward has since been changed in place.")
        return tensor.to(origin)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        output = call(*args, **kwargs)
    move(float("inf"))
    return output
