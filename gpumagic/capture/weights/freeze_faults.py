"""Ways in which freezing by hand fails, seen while the first steps run."""

import difflib
from typing import Any

import torch
from torch import nn

from gpumagic.capture.calls.called_modules import Models
from gpumagic.internals import modules, tensors
from gpumagic.record.trace import NO_MODULE, FreezeFault

_FLAG = "requires_grad"
_OTHER_FLAGS = ("trainable",)
_MOST_MASKED = 8


class FreezeFaults:
    def __init__(self, models: Models) -> None:
        self._models = models
        self.found: dict[tuple[str, int], FreezeFault] = {}
        self._versions: dict[int, int] = {}
        """That of each gradient, as backward left it."""
        self._suspects: set[int] = set()
        self._filled: dict[int, float] = {}
        self._unhook: list[Any] = []

    def after_backward(self) -> None:
        with tensors.undisturbed():
            for module, _ in self._models.members():
                for weight in modules.weights(module):
                    if (gradient := tensors.gradient(weight)) is not None:
                        self._versions[id(weight)] = tensors.version(gradient)
                        if id(weight) in self._suspects and not tensors.gradient_hooks(weight):
                            self._filled[id(weight)] = tensors.count_nonzero(gradient)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        with tensors.undisturbed():
            decay = {
                id(weight): group.get("weight_decay") for group in optimizer.param_groups for weight in group["params"]
            }
            for module, index in self._models.members():
                self._check_flags(module, index, decay.keys())
            self._check_shared_weights(decay.keys())
            self._check_masks(optimizer, {key: rate for key, rate in decay.items() if type(rate) is float and rate > 0})

    def stop(self) -> None:
        while self._unhook:
            self._unhook.pop()()

    def _check_flags(self, module: nn.Module, index: int, optimized: Any) -> None:
        def learns(weight: Any) -> bool:
            return id(weight) in optimized and tensors.gradient(weight) is not None

        for weight in filter(learns, modules.weights(module)):
            if name := _stray_flag(tensors.attributes(weight)):
                self.found["misspelt-flag", index] = FreezeFault("misspelt-flag", index, name)
        if name := _stray_flag(modules.state(module)):
            weights = [weight for _, _, part in modules.tree(module) for weight in modules.weights(part)]
            if weights and all(map(tensors.requires_grad, weights)) and any(map(learns, weights)):
                self.found["flag-on-module", index] = FreezeFault("flag-on-module", index, name)

    def _check_shared_weights(self, optimized: Any) -> None:
        """In a model that is mostly frozen, a weight that was unfrozen for one module also trains in another."""
        members = {index: list(modules.weights(module)) for module, index in self._models.members()}
        flags = [tensors.requires_grad(weight) for weights in members.values() for weight in weights]
        owners: dict[int, int] = {}
        if 2 * sum(flags) >= len(flags):
            return
        for index, weights in members.items():
            for weight in weights:
                trains = id(weight) in optimized and tensors.requires_grad(weight)
                if trains and (first := owners.setdefault(id(weight), index)) != index:
                    for sharer in (first, index):
                        self.found["shared-weight", sharer] = FreezeFault("shared-weight", sharer, str(first))

    def _check_masks(self, optimizer: torch.optim.Optimizer, decay: dict[int, float]) -> None:
        """Counting zeros takes a pass over a gradient, so it is done only for the few that something has changed."""
        weights = [weight for weight in modules.parameters_of(optimizer) if tensors.gradient(weight) is not None]
        changes = {
            id(weight): tensors.version(tensors.gradient(weight)) - self._versions.get(id(weight), 1 << 60)
            for weight in weights
        }
        usual = max(0, min(changes.values())) if len(changes) > _MOST_MASKED else 0  # Clipping changes them all.
        for weight in weights:
            if id(weight) not in decay:
                continue
            owner = self._models.owners.get(id(weight), NO_MODULE)
            if id(weight) in self._filled:
                if tensors.count_nonzero(tensors.gradient(weight)) < 0.99 * self._filled.pop(id(weight)):
                    self.found["decayed-mask", owner] = FreezeFault("decayed-mask", owner, f"{decay[id(weight)]:g}")
            elif changes[id(weight)] > usual or tensors.gradient_hooks(weight):
                self._suspect(weight)

    def _suspect(self, weight: Any) -> None:
        if (key := id(weight)) in self._suspects or len(self._suspects) >= _MOST_MASKED:
            return
        self._suspects.add(key)

        def before_theirs(gradient: Any) -> None:
            self._filled[key] = tensors.count_nonzero(gradient)

        if tensors.gradient_hooks(weight):
            self._unhook.append(tensors.hook_first(weight, before_theirs))


def _stray_flag(attributes: dict[str, Any]) -> str | None:
    """An attribute that was set to False, and that looks like the flag but is not."""
    names = (name for name, value in attributes.items() if value is False and type(name) is str and name != "training")
    return next(
        (name for name in names if name in _OTHER_FLAGS or difflib.get_close_matches(name, [_FLAG], 1, 0.8)), None
    )
