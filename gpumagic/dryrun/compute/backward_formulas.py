"""For a tensor subclass, PyTorch's backward pass avoids working in place. On a GPU it does, and so it does here."""

from collections import deque
from typing import Any

import torch

from gpumagic.dryrun.gpu.tensor import Simulated, memory_of
from gpumagic.internals import autograd, dispatch

aten: Any = torch.ops.aten
_FILLS = {aten.scatter, aten.scatter_add, aten.index_add, aten.index_put, aten.put, aten.index_fill, aten.masked_fill}
_BLANKS = {aten.zeros, aten.new_zeros, aten.zeros_like, aten.where}
_TERMS = {aten.mul, aten.div, aten.neg, aten.where, aten.sub}
_recent: deque[tuple[Any, object]] = deque(maxlen=4)
"""The last few operators of the backward pass, each with the place of its result."""


def result_in_place(packet: Any, args: Any) -> Any:
    """The argument that a GPU would have written the result into, if any."""
    can_be_in_place = packet in _FILLS or packet is aten.add
    if not can_be_in_place or not isinstance(args[0], Simulated) or not _is_plain_backward():
        return None
    makers = {maker for maker, place in _recent if place == memory_of(args[0]).place}
    if packet is not aten.add:
        return args[0] if makers & _BLANKS and args[0].is_contiguous() else None
    # A sum of two fresh terms is a formula's. Any other adds up the gradients of a tensor that was used twice.
    is_alike = isinstance(args[1], Simulated) and (args[0].shape, args[0].dtype) == (args[1].shape, args[1].dtype)
    return args[0] if is_alike and not makers & _TERMS and dispatch.is_only_an_argument(args[0]) else None


def note(packet: Any, outputs: list[Any]) -> None:
    if outputs and isinstance(outputs[0], Simulated) and _is_plain_backward():
        _recent.append((packet, memory_of(outputs[0]).place))


def _is_plain_backward() -> bool:
    """Not one that makes a graph, as recomputing does."""
    return autograd.is_in_backward() and not torch.is_grad_enabled()
