"""Keep one module in eval mode, whatever `train()` is told. The hold lives on the module, so a deep copy has it too."""

import functools
import weakref
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook

_norm_layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class ModuleMethod:
    """Stands in for one method of one module."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)  # A cycle would keep a deleted model's memory until the next collection.

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleMethod":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), module=weakref.ref(memo.get(id(self.module()), self.module())))
        return twin


class _StayInEval(ModuleMethod):
    """For `train`. A hook would be ignored once the model is compiled."""

    def __init__(self, module: nn.Module, wanted: bool) -> None:
        super().__init__(module)
        self.wanted = wanted

    def __call__(self, mode: bool = True) -> nn.Module | None:
        if (module := self.module()) is not None:
            type(module).train(module, mode)
            module.training, self.wanted = False, mode
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model must load where gpumagic is not installed, so it gets the plain method."""
        return getattr, (self.module(), "train")


class _NoReset(ModuleMethod):
    """For `reset_running_stats`. `update_bn` would empty the statistics, and eval mode would not refill them."""

    def __call__(self) -> None:
        pass

    def __deepcopy__(self, memo: dict[int, Any]) -> ModuleMethod:
        twin = super().__deepcopy__(memo)
        if (module := twin.module()) is not None:
            _watch_conversions(module)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.module(), "reset_running_stats")


def reduce_hold(value: object) -> tuple[Any, ...] | None:
    """For a pickle that only gpumagic will read, in which the hold should survive."""
    return (_StayInEval, (value.module(), value.wanted)) if type(value) is _StayInEval else None


def is_kept(module: nn.Module) -> bool:
    return type(module.__dict__.get("train")) is _StayInEval


def keep(module: nn.Module) -> None:
    if not is_kept(module):
        module.__dict__["train"] = _StayInEval(module, module.training)
        module.training = False
        if hasattr(type(module), "reset_running_stats"):
            module.__dict__["reset_running_stats"] = _NoReset(module)
            _watch_conversions(module)


def _watch_conversions(module: nn.Module) -> None:
    _norm_layers.add(module)
    _hook_once()


@functools.cache
def _hook_once() -> None:
    register_module_buffer_registration_hook(_follow_statistics)


def _follow_statistics(module: nn.Module, name: str, buffer: Any) -> None:
    """A conversion, such as `convert_sync_batchnorm`, hands a held layer's statistics to a new layer."""
    if name == "running_mean" and buffer is not None and isinstance(module, nn.modules.batchnorm._NormBase):
        givers = (layer for layer in _norm_layers if layer is not module and is_kept(layer))
        if any(giver._buffers.get(name) is buffer for giver in givers):
            keep(module)


def release(module: nn.Module) -> None:
    if is_kept(module):
        module.training = module.__dict__.pop("train").wanted
        module.__dict__.pop("reset_running_stats", None)
