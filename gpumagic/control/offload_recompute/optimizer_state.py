"""Keep an optimizer's state on the host. The step still runs beside the weights, for a few of them at a time."""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from gpumagic.control.module_tree import ControlError
from gpumagic.control.offload_recompute.offloading import check_host_has_room
from gpumagic.internals import modules
from gpumagic.record.units import MiB

_ORIGINAL = "_gpumagic_original"
_HOOK = "_gpumagic_hook"
_PARTS, _LARGEST_PART = 16, 128 * MiB
_followed: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_following: list[RemovableHandle] = []


def is_offloaded(optimizer: Optimizer) -> bool:
    return _ORIGINAL in vars(type(optimizer))


def check(name: str, optimizer: Optimizer) -> None:
    kind = vars(type(optimizer)).get(_ORIGINAL, type(optimizer))
    if not kind.step.__module__.startswith("torch.optim.") or issubclass(kind, torch.optim.LBFGS):
        raise ControlError(
            f"Cannot offload `{name}`: the step of {kind.__name__} may need all weights at once. Use an optimizer of "
            "`torch.optim`, other than LBFGS."
        )
    if any(group.get("capturable") or group.get("differentiable") for group in optimizer.param_groups):
        raise ControlError(f"Cannot offload `{name}`. Create it without `capturable` and `differentiable`.")


def offload(optimizer: Any) -> None:
    if not is_offloaded(optimizer):
        _to_host(optimizer, modules.parameters_of(optimizer), {})
        optimizer.__class__ = _offloaded(optimizer.__class__)
        _add_hook(optimizer)


def undo(optimizer: Optimizer) -> None:
    _to_weights(optimizer, modules.parameters_of(optimizer))
    vars(optimizer).pop(_HOOK).remove()
    optimizer.__class__ = vars(type(optimizer))[_ORIGINAL]


def follow(module: nn.Module) -> None:
    """Offload each optimizer that steps its weights, such as one that a trainer has yet to make."""
    _followed.add(module)
    if not _following:
        _following.append(register_optimizer_step_pre_hook(_adopt))


def stop_following(module: nn.Module) -> None:
    _followed.discard(module)
    if _following and not _followed:
        _following.pop().remove()


def _adopt(optimizer: Optimizer, *_: Any) -> None:
    if is_offloaded(optimizer):
        return
    own = set(map(id, modules.parameters_of(optimizer)))
    if any(id(weight) in own for module in _followed for weight in module.parameters()):
        try:
            check(type(optimizer).__name__, optimizer)
        except ControlError as refusal:
            warnings.warn(f"{refusal} Its state stays where it is.", stacklevel=3)
        else:
            offload(optimizer)


def _entries(optimizer: Optimizer, weights: list[Any]) -> Iterator[tuple[Any, dict[str, Any], str]]:
    """Counters stay where the optimizer put them."""
    for weight in weights:
        state = optimizer.state.get(weight, {})
        yield from ((weight, state, key) for key, value in state.items() if torch.is_tensor(value) and value.dim())


def _to_weights(optimizer: Optimizer, weights: list[Any]) -> dict[tuple[int, str], torch.Tensor]:
    """Returns the host's tensors."""
    homes = {}
    for weight, state, key in _entries(optimizer, weights):
        homes[id(weight), key], state[key] = state[key], state[key].to(weight.device)
    return homes


def _to_host(optimizer: Optimizer, weights: list[Any], homes: dict[tuple[int, str], torch.Tensor]) -> None:
    away = [(state, key, homes.get((id(weight), key))) for weight, state, key in _entries(optimizer, weights)]
    away = [(state, key, home) for state, key, home in away if state[key].is_cuda]
    is_new = [home is None or home.is_cuda for _, _, home in away]
    needed = sum(state[key].nbytes for (state, key, _), new in zip(away, is_new, strict=True) if new)
    if needed:
        check_host_has_room(needed, "the optimizer's state")
    for (state, key, home), new in zip(away, is_new, strict=True):
        state[key] = state[key].cpu() if new or home is None else home.copy_(state[key])


def _parts(groups: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    most = min(_LARGEST_PART, sum(weight.nbytes for group in groups for weight in group["params"]) // _PARTS)
    for group in groups:
        part, count = list[Any](), 0
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if part and count + weight.nbytes > most:
                yield {**group, "params": part}
                part, count = [], 0
            part.append(weight)
            count += weight.nbytes
        if part:
            yield {**group, "params": part}


def _add_hook(optimizer: Optimizer) -> None:
    """A new `step` would not do, since schedulers and trainers keep the old one."""
    if _HOOK not in vars(optimizer):
        vars(optimizer)[_HOOK] = optimizer.register_step_pre_hook(_with_our_closure)


def _with_our_closure(optimizer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args[:1], {"closure": functools.partial(_step_in_parts, optimizer, *args[1:], **kwargs)}


def _step_in_parts(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
    """The step that calls this then finds no groups left to update."""
    loss = closure() if closure else None
    groups, step = optimizer.param_groups, vars(type(optimizer))[_ORIGINAL].step
    without_hooks = step.__wrapped__ if getattr(step, "hooked", False) else step
    try:
        for part in _parts(groups):
            optimizer.param_groups, homes = [part], _to_weights(optimizer, part["params"])
            without_hooks(optimizer)
            _to_host(optimizer, part["params"], homes)
    finally:
        optimizer.param_groups = groups

    def no_groups() -> Iterator[Any]:
        optimizer.param_groups = groups
        yield from ()

    optimizer.param_groups = no_groups()
    return loss


@functools.cache
def _offloaded(original: Any) -> Any:
    def load_state_dict(self: Any, state: dict[str, Any]) -> None:
        original.load_state_dict(self, state)
        _to_host(self, modules.parameters_of(self), {})

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (original,), self.__getstate__()

    def set_state(self: Any, state: dict[str, Any]) -> None:
        original.__setstate__(self, state)
        _add_hook(self)

    members = {"load_state_dict": load_state_dict, "__reduce_ex__": reduce, "__setstate__": set_state}
    members |= {_ORIGINAL: original, "__module__": original.__module__}
    return type(original)(original.__name__, (original,), members)


def _blank(original: Any) -> Any:
    """Pickles name this function."""
    return object.__new__(_offloaded(original))
