"""A parameter keeps its identity, and any tensor its class, when its data moves to or from a simulated GPU."""

import functools
from typing import Any

import torch
from torch import nn

from gpumagic.dryrun.gpu.tensor import Simulated, for_real
from gpumagic.internals import dispatch
from gpumagic.internals.patches import replace

_data: Any = torch.Tensor.data
_cast, _new = torch.Tensor.as_subclass, torch.Tensor.__new__


def install() -> None:
    replace(
        torch.Tensor,
        data=property(_data.__get__, _set_data),
        as_subclass=_as_subclass,
        __new__=staticmethod(_constructed),
    )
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
        if is_simulated:
            weight.__class__ = Simulated
        elif is_parameter:
            weight.__class__ = nn.Parameter
        else:
            weight.__class__ = torch.Tensor
        vars(weight).update({"_is_param": True} if is_parameter else {})
    else:
        weight.__class__ = simulated_class(own) if is_simulated else own


@functools.cache
def simulated_class(kind: type) -> type:
    """For a subclass of tensors, or a library's own kind of parameter, such as a quantised one."""
    members = {"plain_class": kind, "__module__": kind.__module__, "__repr__": Simulated.__repr__}
    is_weight = issubclass(kind, nn.Parameter)
    own = next(vars(base)["__torch_function__"] for base in kind.__mro__ if "__torch_function__" in vars(base))
    members["__torch_function__"] = dispatch.NO_TORCH_FUNCTION if is_weight else _as_plain_class(kind, own)
    return type(kind)(kind.__name__, (kind, Simulated), members)


def _as_plain_class(kind: type, own: Any) -> Any:
    """A subclass compares the classes of an operator's arguments with its own, so it must see the ones it knows."""
    if not isinstance(own, classmethod):
        return own

    def call(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return own.__func__(
            kind, function, tuple(getattr(given, "plain_class", given) for given in types), args, kwargs
        )

    return classmethod(call)


def _as_subclass(tensor: torch.Tensor, kind: Any) -> Any:
    kind = getattr(kind, "plain_class", kind)
    if not isinstance(tensor, Simulated):
        with dispatch.no_dispatch():
            return _cast(tensor, torch.Tensor if kind is Simulated else kind)
    with dispatch.no_torch_function():
        alias = torch.ops.aten.alias(tensor)
    alias.__class__ = Simulated if kind in (torch.Tensor, Simulated) else simulated_class(kind)
    return alias


def _constructed(kind: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], Simulated):
        return _as_subclass(args[0], kind)
    with dispatch.no_dispatch():
        made = _new(kind, *args, **kwargs)
    device = dispatch.default_device()  # The old way to set it reaches this constructor too.
    return made.to(device) if kind is torch.Tensor and device is not None else made


def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if isinstance(tensor, Simulated) or isinstance(value, Simulated):
        gradient = tensor.grad if tensor.is_leaf else None
        become(tensor, value, isinstance(tensor, nn.Parameter))
        if gradient is not None and (gradient.dtype, gradient.device) == (tensor.dtype, tensor.device):
            tensor.grad = gradient
    else:
        _data.__set__(tensor, value)


def _make_subclass(cls: Any, data: torch.Tensor, requires_grad: bool = False, **kwargs: Any) -> Any:
    requires_grad = kwargs.pop("require_grad", requires_grad)
    if not isinstance(data, Simulated) or cls is torch.Tensor:
        return dispatch.make_plain_subclass(getattr(cls, "plain_class", cls), data, requires_grad, **kwargs)
    kind: Any = cls
    with for_real():
        made = dispatch.make_subclass(kind if issubclass(cls, Simulated) else simulated_class(kind), data)
        return made.requires_grad_(requires_grad)


def _like_a_parameter(kind: type, data: torch.Tensor, requires_grad: bool = True, **_: Any) -> Any:
    """Libraries make a parameter's replacement by calling its class."""
    if issubclass(own := getattr(kind, "plain_class", nn.Parameter), nn.Parameter):
        return nn.Parameter(data, requires_grad)
    return _as_subclass(data, own)
