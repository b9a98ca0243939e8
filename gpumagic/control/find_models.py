"""The models and optimizers that the user's variables hold."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gpumagic.control import paths
from gpumagic.control.freeze.optimizers import unwrapped
from gpumagic.control.module_tree import descendants
from gpumagic.control.paths import Target
from gpumagic.internals import modules

_DEPTH = 2
_LARGEST_CONTAINER = 200


class Surroundings:
    """Looks two steps into each variable, which reaches `trainer.model` and `optimizers['generator']`."""

    def __init__(self, namespace: Mapping[str, object]) -> None:
        self.namespace = namespace

    @cached_property
    def optimizers(self) -> dict[str, Optimizer]:
        found = {
            id(inner): (target.path, inner)
            for target in self._nearby[::-1]
            if issubclass(type(inner := unwrapped(target.value)), Optimizer)
        }
        return {path: model for path, model in found.values() if "param_groups" in vars(model)}

    @cached_property
    def models(self) -> list[Target]:
        """The modules that are not part of another."""
        candidates = [target for target in self._nearby if modules.is_module(target.value)]
        inside = {id(target.value): {id(part) for part in descendants([target.value])} for target in candidates}
        seen: set[int] = set()
        outermost = []
        for target in sorted(candidates, key=lambda target: -len(inside[id(target.value)])):
            if id(target.value) not in seen:
                seen |= inside[id(target.value)]
                outermost.append(target)
        return outermost

    def wrappers_of(self, module: nn.Module) -> list[Target]:
        """The variables whose models contain `module`, which a path from another variable would not show."""
        wrapping = (target for target in self._nearby if modules.is_module(target.value) and target.value is not module)
        return [target for target in wrapping if any(part is module for part in descendants([target.value]))]

    def locate(self, value: Any) -> Target:
        """A module or a parameter, as part of the model that has it."""
        for model in self.models:
            pending = [model]
            for target in pending:
                if target.value is value:
                    return target
                if modules.is_module(target.value):
                    pending += (member for _, member in paths.members(target))
        named = next((target for target in self._nearby if target.value is value), None)
        return named or Target("model" if modules.is_module(value) else "parameter", value)

    @cached_property
    def _nearby(self) -> list[Target]:
        level = found = [Target(name, value) for name, value in self.namespace.items() if name[:1] != "_"]
        for _ in range(_DEPTH):
            level = [member for target in level for member in _inside(target)]
            found = found + level
        return [target for target in found if issubclass(type(target.value), nn.Module | Optimizer | nn.Parameter)]


def _inside(target: Target) -> Iterator[Target]:
    kind = type(target.value)
    base = next((base for base in (list, tuple, dict) if issubclass(kind, base)), None)
    is_closed = issubclass(kind, nn.Module | type) or (base is None and kind.__module__ in ("builtins", "numpy"))
    if not is_closed and (base is None or base.__len__(target.value) <= _LARGEST_CONTAINER):
        yield from (member for _, member in paths.members(target))
