"""Hold still what moves without any gradient: running statistics, observers, and `max_norm`.

The holds live on the modules, so that a deep copy is held too.
"""

import functools
import operator
import warnings
from typing import Any

import torch
from torch import nn

from gpumagic.control.freeze import eval_mode, own_methods
from gpumagic.control.freeze.own_state import Watch
from gpumagic.internals import modules

_WATCH, _MAX_NORM = own_methods.WATCH, "_gpumagic_max_norm"
_SCRIPTING = "__prepare_scriptable__"
_OBSERVER = "_gpumagic_observer_was"
"""Only in models that an earlier release pickled: what `observer_enabled` was before it was set to 0."""


def _is_spectral_norm(value: object) -> bool:
    return type(value).__name__ in ("SpectralNorm", "_SpectralNorm")


def has_statistics(module: nn.Module) -> bool:
    """Whether it is one of PyTorch's own layers that update their buffers in training mode, and only then."""
    if not (buffers := modules.buffers(module)):
        return False
    if isinstance(module, nn.modules.batchnorm._NormBase | torch.jit.ScriptModule) or modules.has_fixed_mode(module):
        return buffers.get("running_mean") is not None
    is_normed = any(_is_spectral_norm(owner) for owner in (module, *module._forward_pre_hooks.values()))
    return is_normed and not isinstance(module, nn.RNNBase)  # cuDNN refuses backward through an RNN in eval mode.


def _may_write_weights(module: nn.Module) -> bool:
    return takes_hooks(module) and own_methods.may_write_weights(module) and any(True for _ in module.parameters())


def takes_hooks(module: nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule) and not modules.has_fixed_mode(module)


def can_hold(module: nn.Module) -> bool:
    """Whether it has state that a forward pass might change."""
    if not modules.buffers(module) or modules.has_fixed_mode(module):
        return False
    return has_statistics(module) or (takes_hooks(module) and bool(modules.table(module, "_buffers")))


def is_held(module: nn.Module) -> bool:
    return eval_mode.is_kept(module) or type(module.__dict__.get(_WATCH)) is Watch or _OBSERVER in module.__dict__


def would_move(module: nn.Module) -> bool:
    """Whether it is held, and known to change otherwise."""
    return eval_mode.is_kept(module) or bool(getattr(module.__dict__.get(_WATCH), "moving", False))


def hold(module: nn.Module) -> None:
    if is_held(module):
        return
    if can_hold(module) and has_statistics(module):
        eval_mode.keep(module)
    elif (has_weights := _may_write_weights(module)) or can_hold(module):
        release(module)  # An unpickled one has hooks that do nothing.
        watch = module.__dict__[_WATCH] = Watch(has_weights)
        watch.attach(module)
        for name in own_methods.of_the_user(module):
            if name not in module.__dict__:
                module.__dict__[name] = own_methods.HeldMethod(module, name)
        if not hasattr(module, _SCRIPTING):
            module.__dict__[_SCRIPTING] = _ReleaseForScripting(module)


class _ReleaseForScripting(eval_mode.ModuleMethod):
    """`torch.jit.script` calls this first. It cannot compile our hooks."""

    def __call__(self) -> nn.Module | None:
        if (module := self.module()) is not None:
            warnings.warn(f"Scripting ends the hold on the buffers of this {type(module).__name__}.", stacklevel=2)
            release(module)
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (operator.itemgetter(0), [self.module()])


def release(module: nn.Module) -> None:
    eval_mode.release(module)
    if _OBSERVER in module.__dict__:
        modules.buffers(module)["observer_enabled"][0] = module.__dict__.pop(_OBSERVER)
    if (watch := module.__dict__.pop(_WATCH, None)) is not None:
        module.__dict__.pop(_SCRIPTING, None)
        for name in own_methods.of_the_user(module):
            method = module.__dict__.get(name)
            if isinstance(method, own_methods.HeldMethod) or getattr(method, "__self__", None) is module:
                del module.__dict__[name]
        modules.remove_forward_hooks(module, watch if type(watch) is tuple else watch.hooks)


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


_renormalise.__module__ = "gpumagic.control.stillness"  # The name that pickles use.
