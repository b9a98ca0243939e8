"""Hold still the state of a module that we know nothing about, by running it on copies and seeing what it changes."""

import contextlib
import copy
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gpumagic.control.freeze import eval_mode
from gpumagic.internals import modules, tensors

_SMALL_BYTES = 1 << 20
_PLAIN = (int, float, bool, str, tuple, type(None))


@dataclass
class _Call:
    originals: dict[tuple[str, str], tuple[torch.Tensor, torch.Tensor, int]]
    """By table and name: the tensor, its copy, and the copy's version."""
    attributes: dict[str, Any]
    random: list[torch.Tensor]
    inputs: list[tuple[torch.Tensor, int]]


class _Calls(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[int, _Call]] = []


_calls = _Calls()


class Watch:
    """Two hooks. `fixed` names the parameters that were not trainable anyway, which some layers use as state."""

    def __init__(self, fixed: tuple[str, ...]) -> None:
        self.fixed = fixed
        self.moving: set[tuple[str, str]] = set()
        self.modes_seen: set[bool] = set()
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
        twin = Watch(self.fixed)
        twin.moving, twin.modes_seen, twin.hooks = set(self.moving), set(self.modes_seen), self.hooks
        return twin

    def swap_for_compiler(self, module: nn.Module, is_before: bool) -> None:
        """Simple enough to be traced. The compiler drops the copies that nothing writes to."""
        if is_before:
            self._swapped = {name: each for name, each in module._buffers.items() if each is not None}
        for name, tensor in self._swapped.items():
            twin = torch.zeros_like(tensor) if name == "observer_enabled" else tensor.clone()
            module._buffers[name] = twin if is_before else tensor

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """A large tensor is copied only until it has been seen to stay as it is, in training and in evaluation."""
        is_new, originals = module.training not in self.modes_seen, {}
        for place in (*(("_buffers", name) for name in module._buffers), *(("_parameters", n) for n in self.fixed)):
            tensor = vars(module)[place[0]].get(place[1])
            is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
            if is_plain and not tensor.is_meta and (is_new or place in self.moving or tensor.nbytes <= _SMALL_BYTES):
                twin = torch.zeros_like(tensor) if place[1] == "observer_enabled" else tensor.detach().clone()
                vars(module)[place[0]][place[1]] = twin = nn.Parameter(twin, False) if place[0] != "_buffers" else twin
                originals[place] = (tensor, twin, tensors.version(twin))
        inputs = [(each, tensors.version(each)) for each in args if isinstance(each, torch.Tensor)]
        random = _random_states(inputs) if module.training else []
        _calls.open.append((id(module), _Call(originals, _plain_attributes(module), random, inputs)))

    def after(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if not _calls.open or _calls.open[-1][0] != id(module):
            return None
        call = _calls.open.pop()[1]
        is_new, has_moved = module.training not in self.modes_seen, False
        self.modes_seen.add(module.training)
        is_rebuilt = _plain_attributes(module) != call.attributes
        for (table, name), (tensor, twin, version) in call.originals.items():
            now = vars(module)[table].get(name)
            is_cache = is_rebuilt and name in module._non_persistent_buffers_set
            if now is not twin and (is_cache or now is None or now.shape != tensor.shape):
                continue  # A table that grows with the input is no statistic, and its other attributes describe it.
            vars(module)[table][name] = tensor
            if name != "observer_enabled":
                if now is not twin or tensors.version(twin) != version or (is_new and bool((twin != tensor).any())):
                    self.moving.add((table, name))
                    has_moved = True
                elif tensor.nbytes > _SMALL_BYTES:
                    twin.data = tensor.data  # The graph may have saved the copy.
        return self._switch_to_stored(module, call, args, kwargs) if has_moved and module.training else None

    def _switch_to_stored(self, module: nn.Module, call: _Call, args: Any, kwargs: Any) -> Any:
        """In eval mode a layer uses the statistics that it has stored. But one with its own dropout would lose that."""
        has_drawn = not all(map(torch.equal, call.random, _random_states(call.inputs)))
        if has_drawn or modules.is_replica(module) or isinstance(module, nn.RNNBase):
            return None
        eval_mode.keep(module)
        if modules.children(module) or any(tensors.version(each) != version for each, version in call.inputs):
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


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: id(value) if type(value) is tuple else value
        for name, value in vars(module).items()
        if type(value) in _PLAIN
    }


def _random_states(inputs: list[tuple[torch.Tensor, int]]) -> list[torch.Tensor]:
    cards = {each.device for each, _ in inputs if each.is_cuda}
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, sorted(cards, key=str))]
