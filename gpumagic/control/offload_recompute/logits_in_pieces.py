"""Put off a module's last layer until its result is used, so that a loss can take the logits a few rows at a time.

The layer returns a tensor that only promises its values. What treats each row by itself gives another promise, and a
loss over the classes keeps the promise in pieces. Any other use computes all of it, as the layer would have.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from gpumagic.internals import dispatch, modules

Call = Callable[..., Any]
_PRODUCTS = {"matmul", "__matmul__"}
_DESCRIBING = {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "is_floating_point", "element_size"}
_DESCRIBING |= {"device", "is_cuda", "get_device", "layout", "is_sparse", "is_nested", "requires_grad", "grad_fn"}
_RESHAPING = {"view", "reshape", "flatten", "unflatten", "contiguous"}
_REORDERING = {"transpose", "permute", "movedim", "swapaxes", "mT"}
_BY_ELEMENT = {"float", "to", "detach", "clone", "tanh", "mul", "div", "__truediv__", "__rmul__"}
_ALONG_CLASSES = {"log_softmax", "softmax"}
_REDUCING = {"argmax", "logsumexp"}
_LOSSES = {"cross_entropy", "nll_loss"}


def putting_off(module: nn.Module, rows: int, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return call(*args, **kwargs)
    with _LastLayer(widest_layer(module), rows):
        return call(*args, **kwargs)


def widest_layer(module: nn.Module) -> int:
    """The classes are the longest side of any of its matrices."""
    matrices = (weight for part in module.modules() for weight in modules.weights(part) if weight.dim() == 2)
    return max((max(matrix.shape) for matrix in matrices), default=0)


class _LastLayer(TorchFunctionMode):
    def __init__(self, classes: int, rows: int) -> None:
        super().__init__()
        self._classes, self._rows = classes, rows

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = functools.partial(function, *args, **(kwargs or {}))
        is_product = _name_of(function) in _PRODUCTS
        is_plain = not kwargs and not any(isinstance(argument, Promised) for argument in args)
        if not is_plain or not (function is F.linear or is_product):
            return call()
        hidden, weight, *bias = (argument for argument in args if argument is not None)
        if weight.dim() != 2 or weight.shape[is_product] != self._classes or hidden.shape[:-1].numel() <= self._rows:
            return call()
        # Copies, since the optimizer may have changed the weights by the time that the logits are read.
        weights = tuple(operand.clone() for operand in (weight.T if is_product else weight, *bias))
        layer = _in_this_mode(F.linear, hidden.device)
        recipe = _Recipe(hidden.clone(), weights, layer, hidden.dim() - 1, self._rows)
        return _promised(_Promise(recipe, _in_this_mode(recipe.whole, hidden.device)))


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """The logits are `compute(hidden, *weights)`, with the classes moved from the last dimension to `axis`."""

    hidden: torch.Tensor
    weights: tuple[torch.Tensor, ...]
    compute: Call
    axis: int
    rows: int

    def whole(self) -> Any:
        return self.compute(self.hidden, *self.weights).movedim(-1, self.axis)

    def then(self, step: Call) -> "_Recipe":
        compute, step = self.compute, _in_this_mode(step, self.hidden.device)
        return dataclasses.replace(self, compute=lambda *operands: step(compute(*operands)))

    def plus(self, bias: torch.Tensor) -> "_Recipe":
        """It joins the weights, since it may need a gradient too."""
        compute, add = self.compute, _in_this_mode(torch.add, self.hidden.device)
        return dataclasses.replace(
            self, weights=(*self.weights, bias), compute=lambda *operands: add(compute(*operands[:-1]), operands[-1])
        )

    def in_pieces(self, finish: Call, *by_row: torch.Tensor) -> torch.Tensor:
        """`finish` makes one number of each row of logits."""

        def piece(hidden: torch.Tensor, *rest: torch.Tensor) -> Any:
            return finish(self.compute(hidden, *self.weights), *rest)

        if torch.is_grad_enabled():
            piece = functools.partial(checkpoint, piece, use_reentrant=False, preserve_rng_state=False)
        splits = [
            self.hidden.flatten(0, -2).split(self.rows),
            *(tensor.flatten().split(self.rows) for tensor in by_row),
        ]
        return torch.cat([piece(*parts) for parts in zip(*splits, strict=True)]).view(self.hidden.shape[:-1])


class _Promise:
    def __init__(self, recipe: _Recipe, make: Call, source: "_Promise | None" = None) -> None:
        self.recipe, self._make, self._source = recipe, make, source
        self.value: torch.Tensor | None = None
        self.has_graph = False
        self._followers: list[weakref.ref[_Promise]] = []
        if source:
            source._followers.append(weakref.ref(self))

    def keep(self) -> torch.Tensor:
        """With all that came from the same layer, so that a change in place reaches its views, and nothing else."""
        if self._source:
            self._source.keep()
        elif self.value is None:
            self._fulfil()
        assert self.value is not None
        return self.value

    def _fulfil(self) -> None:
        self.value = self._make(self._source.value) if self._source else self._make()
        for follower in filter(None, (reference() for reference in self._followers)):
            follower._fulfil()
        self._source = None


class Promised(torch.Tensor):
    promise: _Promise

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        if name in _DESCRIBING and args[0].promise.value is None:
            with dispatch.no_subclass_function():
                return function(*args, **kwargs)
        others = dispatch.tensors_in((args[1:], kwargs))
        is_first = (
            bool(args) and isinstance(args[0], Promised) and not any(isinstance(other, Promised) for other in others)
        )
        if is_first and args[0].promise.value is None and not _has_another_graph(args[0]):
            result = _without_keeping(args[0], function, args[1:], kwargs)
            if result is not None:
                return result
        args, kwargs = dispatch.map_tensors(_kept, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For C++ code, such as DataParallel's gathering. Its gradients flow through `_Placeholder`."""
        args, kwargs = dispatch.map_tensors(_values_of, (args, kwargs or {}))
        return operator(*args, **kwargs)


def _values_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.promise.keep().detach() if isinstance(tensor, Promised) else tensor


def _kept(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, Promised):
        return tensor
    if not _has_another_graph(tensor):
        return tensor.promise.keep()
    with dispatch.no_subclass_function():
        return tensor.view(tensor.shape)


def _has_another_graph(tensor: Promised) -> bool:
    """It has if the `forward` of an autograd function made it, and returned it."""
    with dispatch.no_subclass_function():
        return tensor.requires_grad and not tensor.promise.has_graph


def _without_keeping(logits: Promised, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """None where the function needs all the logits at once."""
    name, recipe = _name_of(function), logits.promise.recipe

    def apply(tensor: torch.Tensor) -> Any:
        return function(tensor, *args, **kwargs)

    if name in _LOSSES:
        return _loss(recipe, function, *args, **kwargs)
    dimension = kwargs.get("dim", args[0] if args else None)
    is_along_classes = type(dimension) is int and dimension % logits.dim() == recipe.axis
    is_along_classes &= len(args) < 2 and not kwargs.get("keepdim")
    along_rows = functools.partial(function, **kwargs | {"dim": -1})
    if name in _REDUCING and is_along_classes:
        return recipe.in_pieces(along_rows)
    if name in _ALONG_CLASSES and is_along_classes:
        following = recipe.then(along_rows)
    elif name in _BY_ELEMENT and not dispatch.tensors_in((args, kwargs)):
        following = recipe.then(apply)
    elif name == "add" and not kwargs and _is_a_bias(logits, args[0]):
        args = (args[0].clone(),)  # As with the layer's own weights.
        following = recipe.plus(args[0].flatten())
    elif (following := _rearranged(logits, name, apply, args)) is None:  # type: ignore[assignment]
        return None
    return _promised(_Promise(following, _in_this_mode(apply, recipe.hidden.device), logits.promise))


def _is_a_bias(logits: Promised, other: Any) -> bool:
    """One number for each class, the same in every row."""
    if not isinstance(other, torch.Tensor) or not other.is_floating_point() or not 1 <= other.dim() <= logits.dim():
        return False
    return logits.promise.recipe.axis == logits.dim() - 1 and other.shape[-1] == other.numel() == logits.shape[-1]


def _rearranged(logits: Promised, name: str, apply: Call, args: Any) -> _Recipe | None:
    """What only picks or reorders the rows can be done to the layer's input instead."""
    recipe, rank = logits.promise.recipe, logits.dim()
    hidden, is_last = recipe.hidden, recipe.axis == rank - 1
    if name in _REORDERING:
        marked = torch.empty([1 + (at == recipe.axis) for at in range(rank)], device="meta")
        axis = apply(marked).shape.index(2)
        return dataclasses.replace(recipe, hidden=apply(hidden.movedim(-1, recipe.axis)).movedim(axis, -1), axis=axis)
    if name in _RESHAPING and is_last:
        shape = apply(torch.empty(logits.shape, dtype=logits.dtype, device="meta")).shape
        if shape[-1] != logits.shape[-1]:
            return None
        hidden = hidden.reshape(*shape[:-1], hidden.shape[-1])
    elif name == "__getitem__" and is_last and _leaves_last_dimension(args[0], rank):
        hidden = apply(hidden)
    else:
        return None
    return dataclasses.replace(recipe, hidden=hidden, axis=hidden.dim() - 1) if hidden.dim() > 1 else None


def _leaves_last_dimension(key: Any, rank: int) -> bool:
    parts = key if isinstance(key, tuple) else (key,)
    if not parts or isinstance(key, list):
        return False
    if isinstance(parts[-1], slice) and parts[-1] == slice(None):
        return True
    is_plain = all(isinstance(part, int | slice | torch.Tensor) for part in parts)
    return is_plain and sum(max(1, getattr(part, "ndim", 1)) for part in parts) < rank


def _loss(recipe: _Recipe, function: Call, target: torch.Tensor, **options: Any) -> torch.Tensor | None:
    """The divisor is that of the whole batch."""
    has_old_options = options["size_average"] is not None or options["reduce"] is not None
    if recipe.axis != 1 or target.shape != recipe.hidden.shape[:-1] or has_old_options:
        return None
    losses = recipe.in_pieces(functools.partial(function, **options | {"reduction": "none"}), target)
    if options["reduction"] == "none":
        return losses
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    if options["reduction"] == "mean":
        counts = target != options["ignore_index"]
        total = total / (counts if options["weight"] is None else options["weight"][target * counts] * counts).sum()
    return total.to(losses.dtype)


def _promised(promise: _Promise) -> Any:
    recipe = promise.recipe
    sample = recipe.compute(recipe.hidden.flatten(0, -2)[:0], *recipe.weights)
    shape = list(recipe.hidden.shape[:-1])
    shape.insert(recipe.axis, sample.shape[-1])
    with torch.set_grad_enabled(has_graph := sample.requires_grad and torch.is_grad_enabled()):
        result = _Placeholder.apply(recipe, shape, sample.detach(), recipe.hidden, *recipe.weights)
    result.promise, promise.has_graph = promise, has_graph
    return result


class _Placeholder(torch.autograd.Function):
    """It ties a promise to the graph, for code that follows the graph in C++, as DistributedDataParallel does."""

    @staticmethod
    def forward(context: Any, recipe: _Recipe, shape: list[int], sample: torch.Tensor, *operands: torch.Tensor) -> Any:
        context.recipe = recipe
        return dispatch.as_class(Promised, sample.new_empty_strided(shape, [0] * len(shape)), False)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        recipe = context.recipe
        hidden, *weights = operands = [tensor.detach().requires_grad_() for tensor in (recipe.hidden, *recipe.weights)]
        with torch.enable_grad():
            logits = dataclasses.replace(recipe, hidden=hidden, weights=tuple(weights)).whole()
        return None, None, None, *torch.autograd.grad(logits, operands, gradient)


def _in_this_mode(function: Call, device: torch.device) -> Call:
    """Whenever it is called, autograd and autocast are as they are now."""
    is_inference, with_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    dtype, is_autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    def call(*args: Any) -> Any:
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode(is_inference))
            modes.enter_context(torch.set_grad_enabled(with_grad))
            modes.enter_context(torch.autocast(device.type, dtype, is_autocast))
            return function(*args)

    return call


def _name_of(function: Any) -> str:
    """A property arrives as its getter."""
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name
