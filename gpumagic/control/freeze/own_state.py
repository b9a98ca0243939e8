"""Hold still the state of a module that we know nothing about, by running it on copies and seeing what it changes."""

import contextlib
import copy
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from gpumagic.control.freeze import eval_mode
from gpumagic.internals import modules, tensors
from gpumagic.record.census import FREEZE_NOTE

_FROZEN_HERE = ("was trainable", "was frozen")
_PLAIN = (int, float, bool, str, tuple, type(None))


class _Swapped(NamedTuple):
    owner: nn.Module
    table: str
    name: str
    tensor: torch.Tensor
    twin: torch.Tensor
    version: int


@dataclass
class _Call:
    originals: list[_Swapped]
    attributes: dict[str, Any]
    random: list[torch.Tensor]
    inputs: list[tuple[torch.Tensor, int]]


class _Calls(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[int, _Call]] = []


_calls = _Calls()


class Watch:
    """Two hooks. With `has_weights` it also holds the frozen parameters in and under the module."""

    def __init__(self, has_weights: bool) -> None:
        self.has_weights = has_weights
        self.moving: set[str] = set()
        self.hooks: tuple[int, int] = (-1, -1)
        self._swapped: dict[str, Any] = {}

    def attach(self, module: nn.Module) -> None:
        before = module.register_forward_pre_hook(_Hook(self, "before"), prepend=True)
        after = module.register_forward_hook(_Hook(self, "after"), prepend=True, with_kwargs=True, always_call=True)
        self.hooks = (before.id, after.id)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickled model must load where gpumagic is not installed, so it gets only the hooks' numbers."""
        return tuple, (self.hooks,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Watch":
        twin = Watch(self.has_weights)
        twin.moving, twin.hooks = set(self.moving), self.hooks
        return twin

    def swap_for_compiler(self, module: nn.Module, is_before: bool) -> None:
        """Simple enough to be traced. The compiler drops the copies that nothing writes to."""
        if is_before:
            self._swapped = {name: tensor for name, tensor in module._buffers.items() if tensor is not None}
        for name, tensor in self._swapped.items():
            twin = torch.zeros_like(tensor) if name == "observer_enabled" else tensor.clone()
            module._buffers[name] = twin if is_before else tensor

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        originals, twins = [], dict[int, torch.Tensor]()  # Tied weights stay tied.
        for owner, table, name, tensor in self._state_of(module):
            if id(tensor) not in twins:
                twin = (
                    torch.zeros_like(tensor) if name == "observer_enabled" else tensors.copy_on_write(tensor.detach())
                )
                twins[id(tensor)] = nn.Parameter(twin, False) if table == "_parameters" else twin
            twin = vars(owner)[table][name] = twins[id(tensor)]
            originals.append(_Swapped(owner, table, name, tensor, twin, tensors.version(twin)))
        inputs = [(tensor, tensors.version(tensor)) for tensor in args if isinstance(tensor, torch.Tensor)]
        random = _random_states(inputs) if module.training else []
        _calls.open.append((id(module), _Call(originals, _plain_attributes(module), random, inputs)))

    def _state_of(self, module: nn.Module) -> list[tuple[nn.Module, str, str, Any]]:
        found = [(module, "_buffers", *pair) for pair in module._buffers.items()]
        if self.has_weights:
            for owner in module.modules():
                if not isinstance(owner, nn.RNNBase):  # It would gather its weights anew for each call.
                    found += [
                        (owner, "_parameters", name, weight)
                        for name, weight in owner._parameters.items()
                        if _is_frozen(weight)
                    ]
        return [(owner, table, name, tensor) for owner, table, name, tensor in found if _is_plain(tensor)]

    def is_in_a_call(self, module: nn.Module) -> bool:
        return any(key == id(module) for key, _ in _calls.open)

    def after(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if not _calls.open or _calls.open[-1][0] != id(module):
            return None
        call = _calls.open[-1][1]
        return self._switch_to_stored(module, call, args, kwargs) if self.put_back(module) and module.training else None

    def put_back(self, module: nn.Module) -> list[str]:
        """Returns the names of the tensors that the call would have changed."""
        call, changed = _calls.open.pop()[1], []
        is_rebuilt = _plain_attributes(module) != call.attributes
        for owner, table, name, tensor, twin, version in call.originals:
            now = vars(owner)[table].get(name)
            is_cache = is_rebuilt and name in owner._non_persistent_buffers_set
            if now is not twin and (is_cache or now is None or now.shape != tensor.shape):
                continue  # A table that grows with the input is no statistic, and its other attributes describe it.
            vars(owner)[table][name] = tensor
            if name == "observer_enabled":
                continue
            if now is not twin or tensors.version(twin) != version or _was_written(twin, tensor):
                changed.append(name)
            else:
                twin.data = tensor.data  # The graph may have saved the copy.
        self.moving.update(changed)
        return changed

    def _switch_to_stored(self, module: nn.Module, call: _Call, args: Any, kwargs: Any) -> Any:
        """In eval mode a layer uses the statistics that it has stored. But one with its own dropout would lose that."""
        has_drawn = not all(map(torch.equal, call.random, _random_states(call.inputs)))
        if has_drawn or modules.is_replica(module) or isinstance(module, nn.RNNBase):
            return None
        eval_mode.keep(module)
        if modules.children(module) or any(tensors.version(tensor) != version for tensor, version in call.inputs):
            return None
        self.before(module, args)
        try:
            return module.forward(*args, **kwargs)
        finally:
            self.after(module, args, kwargs, None)


class _Hook:
    def __init__(self, watch: Watch, name: str) -> None:
        self.watch, self.name = watch, name
        self.__name__ = f"gpumagic_{name}"

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.watch.swap_for_compiler(args[0], self.name == "before")
        if torch._C._get_tracing_state():
            return None
        return getattr(self.watch, self.name)(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Hook":
        return _Hook(copy.deepcopy(self.watch, memo), self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        """In a pickle it becomes a function of Python's own that does nothing."""
        return getattr, (contextlib.nullcontext(), "__exit__")


def _is_frozen(weight: Any) -> bool:
    return weight is not None and not weight.requires_grad and vars(weight).get(FREEZE_NOTE) in _FROZEN_HERE


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta


def _was_written(twin: torch.Tensor, tensor: torch.Tensor) -> bool:
    """A write through `.data` raises no version."""
    return not tensors.shares_until_written(twin) and (twin.shape != tensor.shape or bool((twin != tensor).any()))


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: id(value) if type(value) is tuple else value
        for name, value in vars(module).items()
        if type(value) in _PLAIN
    }


def _random_states(inputs: list[tuple[torch.Tensor, int]]) -> list[torch.Tensor]:
    gpus = {tensor.device for tensor, _ in inputs if tensor.is_cuda}
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, sorted(gpus, key=str))]
