"""Keep an optimizer's state on the host. The step still runs beside the weights, for a few of them at a time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from gpumagic.control.module_tree import ControlError
from gpumagic.control.offload_recompute.offloading import check_host_has_room
from gpumagic.internals import modules
from gpumagic.record.units import MiB

_ORIGINAL = "_gpumagic_original"
_PARTS, _LARGEST_PART = 16, 128 * MiB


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
    if "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        raise ControlError(f"Cannot offload `{name}`: another library has replaced its `step`. Undo that first.")


def offload(optimizer: Any) -> None:
    if not is_offloaded(optimizer):
        _to_host(optimizer, modules.parameters_of(optimizer), {})
        vars(optimizer).pop("step", None)  # A scheduler's wrapper, which would call the old class's step.
        optimizer.__class__ = _offloaded(optimizer.__class__)


def undo(optimizer: Optimizer) -> None:
    _to_weights(optimizer, modules.parameters_of(optimizer))
    optimizer.__class__ = vars(type(optimizer))[_ORIGINAL]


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
    check_host_has_room(needed, "the optimizer's state")
    for (state, key, home), new in zip(away, is_new, strict=True):
        state[key] = state[key].cpu() if new or home is None else home.copy_(state[key])


def _parts(groups: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    most = min(_LARGEST_PART, sum(weight.nbytes for group in groups for weight in group["params"]) // _PARTS)
    for group in groups:
        part, count = list[Any](), 0
        for weight in (each for each in group["params"] if each.grad is not None):
            if part and count + weight.nbytes > most:
                yield {**group, "params": part}
                part, count = [], 0
            part.append(weight)
            count += weight.nbytes
        if part:
            yield {**group, "params": part}


@functools.cache
def _offloaded(original: Any) -> Any:
    without_hooks = original.step.__wrapped__ if getattr(original.step, "hooked", False) else original.step

    def step(self: Any, closure: Callable[[], Any] | None = None) -> Any:
        self._opt_called = True  # Schedulers look for this.
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = self.param_groups
        try:
            for part in _parts(groups):
                self.param_groups, homes = [part], _to_weights(self, part["params"])
                without_hooks(self)
                _to_host(self, part["params"], homes)
        finally:
            self.param_groups = groups
        return loss

    def load_state_dict(self: Any, state: dict[str, Any]) -> None:
        original.load_state_dict(self, state)
        _to_host(self, modules.parameters_of(self), {})

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (original,), self.__getstate__()

    with_hooks = Optimizer.profile_hook_step(step)
    vars(with_hooks).update(hooked=True, _wrapped_by_lr_sched=True)
    members = {"step": with_hooks, "load_state_dict": load_state_dict, "__reduce_ex__": reduce, _ORIGINAL: original}
    return type(original)(original.__name__, (original,), members | {"__module__": original.__module__})


def _blank(original: Any) -> Any:
    """Pickles name this function."""
    return object.__new__(_offloaded(original))
