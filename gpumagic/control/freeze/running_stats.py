"""Hold still what moves without any gradient: running statistics, observers, and `max_norm`.

The holds live on the modules, so that a deep copy is held too.
"""

import re
import weakref
from typing import Any

import torch
from torch import nn

from gpumagic.internals import modules

_STATISTICS = re.compile(r"running_|moving_|(^|_)ema(_|$)|_avg$|cluster_size|num_batches_tracked")
_OBSERVER, _MAX_NORM = "_gpumagic_observer_was", "_gpumagic_max_norm"


class _StayInEval:
    """Stands in for one module's `train`. A hook would be ignored once the model is compiled."""

    def __init__(self, module: nn.Module, wanted: bool) -> None:
        self._module = weakref.ref(module)  # A cycle would keep a deleted model's memory until the next collection.
        self.wanted = wanted

    def __call__(self, mode: bool = True) -> nn.Module | None:
        if (module := self._module()) is not None:
            type(module).train(module, mode)
            module.training, self.wanted = False, mode
        return module

    def __deepcopy__(self, memo: dict[int, Any]) -> "_StayInEval":
        return _StayInEval(memo.get(id(self._module()), self._module()), self.wanted)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model must load where gpumagic is not installed, so it gets the plain method."""
        return getattr, (self._module(), "train")


def reduce_hold(value: object) -> tuple[Any, ...] | None:
    """For a pickle that only gpumagic will read, in which the hold should survive."""
    return (_StayInEval, (value._module(), value.wanted)) if type(value) is _StayInEval else None


def _is_spectral_norm(value: object) -> bool:
    return type(value).__name__ in ("SpectralNorm", "_SpectralNorm")


def has_statistics(module: nn.Module) -> bool:
    """Whether a forward pass in training mode changes its buffers."""
    if not (buffers := modules.buffers(module)):
        return False
    named = any(_STATISTICS.search(name) for name, buffer in buffers.items() if buffer is not None)
    return named or any(_is_spectral_norm(each) for each in (module, *module._forward_pre_hooks.values()))


def has_observer(module: nn.Module) -> bool:
    return "observer_enabled" in modules.buffers(module)


def is_held(module: nn.Module) -> bool:
    return type(module.__dict__.get("train")) is _StayInEval or _OBSERVER in module.__dict__


def can_hold(module: nn.Module) -> bool:
    """cuDNN refuses backward through an RNN in eval mode."""
    if not modules.buffers(module) or modules.has_fixed_mode(module):
        return False
    return has_observer(module) or (has_statistics(module) and not isinstance(module, nn.RNNBase))


def hold(module: nn.Module) -> None:
    if is_held(module):
        return
    if has_observer(module):
        switch = modules.buffers(module)["observer_enabled"]
        module.__dict__[_OBSERVER] = int(switch[0])
        switch[0] = 0
    else:
        module.__dict__["train"] = _StayInEval(module, module.training)
        module.training = False


def release(module: nn.Module) -> None:
    if _OBSERVER in module.__dict__:
        modules.buffers(module)["observer_enabled"][0] = module.__dict__.pop(_OBSERVER)
    elif is_held(module):
        module.training = module.__dict__.pop("train").wanted


def renormalises(module: nn.Module) -> bool:
    """An embedding with `max_norm` rescales the rows that it looks up, in place."""
    return module.__dict__.get("max_norm") is not None or _MAX_NORM in module.__dict__


def follow_weight(module: nn.Module) -> None:
    """While an embedding's weight is frozen, rescale its output instead: the result is the same."""
    if not isinstance(module, nn.Embedding):
        return
    if not module.weight.requires_grad and _MAX_NORM not in module.__dict__:
        module.__dict__[_MAX_NORM] = (module.max_norm, module.register_forward_hook(_renormalise, prepend=True).id)
        module.max_norm = None
    elif module.weight.requires_grad and _MAX_NORM in module.__dict__:
        module.max_norm, hook = module.__dict__.pop(_MAX_NORM)
        del module._forward_hooks[hook]


def _renormalise(module: Any, inputs: Any, rows: torch.Tensor) -> torch.Tensor:
    norms, limit = rows.norm(module.norm_type, dim=-1, keepdim=True), module.__dict__[_MAX_NORM][0]
    return torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
