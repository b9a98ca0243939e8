"""A parameter keeps its identity, and its class, when its data moves between the CPU and a simulated GPU."""

import functools
from typing import Any

import torch
from torch import nn

from gpumagic.dryrun.tensor import Simulated, for_real
from gpumagic.internals import dispatch
from gpumagic.internals.patches import replace

_data: Any = torch.Tensor.data


def install() -> None:
    replace(torch.Tensor, data=property(_data.__get__, _set_data))
    dispatch.replace_subclass_maker(_make_subclass)
    replace(Simulated, __new__=staticmethod(_like_a_parameter), __init__=lambda *_, **__: None)


def become(weight: torch.Tensor, moved: torch.Tensor, is_parameter: bool = True) -> None:
    """As on a real GPU: optimizers and tied weights hold the object."""
    own = getattr(type(weight), "plain_class", type(weight))
    moved = moved.detach().requires_grad_(weight.requires_grad and moved.is_floating_point())
    was_simulated, is_simulated = isinstance(weight, Simulated), isinstance(moved, Simulated)
    dispatch.swap_contents(weight, moved)
    moved.__class__ = Simulated if was_simulated else torch.Tensor
    if own in (Simulated, nn.Parameter, torch.Tensor):
        weight.__class__ = Simulated if is_simulated else nn.Parameter if is_parameter else torch.Tensor
        vars(weight).update({"_is_param": True} if is_parameter else {})
    else:
        weight.__class__ = simulated_class(own) if is_simulated else own


@functools.cache
def simulated_class(kind: type) -> type:
    """For a library's own kind of parameter, such as a quantised one."""
    members = {"plain_class": kind, "__module__": kind.__module__, "__torch_function__": dispatch.NO_TORCH_FUNCTION}
    return type(kind.__name__, (kind, Simulated), members | {"__repr__": Simulated.__repr__})


def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if isinstance(tensor, Simulated) or isinstance(value, Simulated):
        gradient = tensor.grad if tensor.is_leaf else None
        become(tensor, value, isinstance(tensor, nn.Parameter))
        if gradient is not None and (gradient.dtype, gradient.device) == (tensor.dtype, tensor.device):
            tensor.grad = gradient
    else:
        _data.__set__(tensor, value)


def _make_subclass(cls: Any, data: torch.Tensor, requires_grad: bool = False, **kwargs: Any) -> Any:
    """Dynamo checks this signature when it is imported."""
    requires_grad = kwargs.pop("require_grad", requires_grad)
    if not isinstance(data, Simulated) or cls is torch.Tensor:
        return dispatch.make_plain_subclass(getattr(cls, "plain_class", cls), data, requires_grad, **kwargs)
    kind: Any = cls
    with for_real():
        made = dispatch.make_subclass(kind if issubclass(cls, Simulated) else simulated_class(kind), data)
    return made.requires_grad_(requires_grad)


def _like_a_parameter(kind: type, data: torch.Tensor, requires_grad: bool = True, **_: Any) -> Any:
    """Libraries make a parameter's replacement by calling its class."""
    return nn.Parameter(data, requires_grad)
