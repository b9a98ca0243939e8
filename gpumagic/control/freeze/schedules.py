"""Freeze for a number of optimizer steps, with no change to the training loop."""

import math
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from gpumagic.control.freeze import flags, optimizers
from gpumagic.control.module_tree import descendants, weights_of
from gpumagic.control.path_names import in_words
from gpumagic.control.selection import Selection
from gpumagic.internals import autograd, call_stack, distributed, modules
from gpumagic.internals.dynamo import hide_from_compiler


@dataclass(frozen=True)
class Rhythm:
    """Frozen for `frozen` steps. Then trained for `trained` and round again, or for good if that is None."""

    frozen: int
    trained: int | None = None


class Schedule:
    """Refers to modules weakly, and ends when they are gone."""

    def __init__(self, selection: Selection, rhythm: Rhythm, hold_statistics: bool) -> None:
        self.rhythm, self.steps = rhythm, 0
        self.ids = {*selection.weights, *map(id, selection.members)}
        self._hold_statistics = hold_statistics
        self._models = [weakref.ref(model.value) for model in selection.models]
        self._loose = [weakref.ref(target.value) for target in selection.targets if not target.modules_above()]
        self._names = in_words(selection.paths)
        self._optimizer: weakref.ref[Optimizer] | None = None
        self._distance = math.inf
        """From the selection to that optimizer's weights, in levels of the model."""
        self._strangers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        """The steps of the other optimizers."""
        self._has_warned = False

    @property
    def is_over(self) -> bool:
        has_run_out = self.rhythm.trained is None and self.steps >= self.rhythm.frozen
        return (
            has_run_out
            or not self.ids
            or not any(reference() is not None for reference in (*self._models, *self._loose))
        )

    def count(self, optimizer: Optimizer) -> None:
        """The optimizer whose weights are nearest sets the pace, for as long as it lives.

        That is one which owns them, or else one that was built from the trainable weights beside them.
        """
        owner = self._optimizer() if self._optimizer else None
        is_new = optimizer not in self._strangers
        if owner is not optimizer and (is_new or (owner is None and self._is_owned_by(optimizer))):
            distance = self._distance_to(optimizer)
            if distance < (math.inf if owner is None else self._distance):
                self.steps -= 0 if owner is None else self.steps  # Those were another optimizer's.
                self._optimizer, self._distance, owner = weakref.ref(optimizer), distance, optimizer
        if owner is optimizer:
            self.steps += 1
            position = self.steps % (self.rhythm.frozen + self.rhythm.trained) if self.rhythm.trained else self.steps
            if position in (0, self.rhythm.frozen):
                self._switch(optimizer, to_frozen=position == 0)
            return
        self._strangers[optimizer] = steps = self._strangers.get(optimizer, 0) + 1
        if owner is None and steps == self.rhythm.frozen and self._is_being_trained():
            self._warn("the optimizer works on other tensors than the model's, as under FSDP or DeepSpeed")

    def _live_models(self) -> list[nn.Module]:
        return [model for reference in self._models if (model := reference()) is not None]

    def _is_owned_by(self, optimizer: Optimizer) -> bool:
        return not self.ids.isdisjoint(map(id, modules.parameters_of(optimizer)))

    def _distance_to(self, optimizer: Optimizer) -> float:
        if self._is_owned_by(optimizer):
            return 0
        owned = set(map(id, modules.parameters_of(optimizer)))
        parents = {id(module): parent for model in self._live_models() for parent, _, module in modules.tree(model)}
        holders = (
            module
            for module in descendants(self._live_models())
            if self.ids & {id(module), *map(id, modules.weights(module))}
        )
        level, distance = next(holders, None), 1
        while level is not None and owned.isdisjoint(weights_of(descendants([level]))):
            level, distance = parents[id(level)], distance + 1
        return math.inf if level is None else distance

    def _is_being_trained(self) -> bool:
        weights = weights_of(descendants(self._live_models())).values()
        return distributed.has_several_ranks() or any(weight.is_leaf and weight.grad is not None for weight in weights)

    def _switch(self, optimizer: Optimizer, to_frozen: bool) -> None:
        everything: list[nn.Module] = descendants(self._live_models())
        own = [weight for module in everything for weight in modules.parameters(module).values()]
        weights = list(
            {
                id(candidate): candidate
                for candidate in (*own, *(one() for one in self._loose))
                if id(candidate) in self.ids
            }.values()
        )
        members = [module for module in everything if id(module) in self.ids]
        thawed = [weight for weight in weights if flags.note_of(weight) == "was trainable"]
        absent = optimizers.missing(thawed, [optimizer, *self._strangers])
        if to_frozen:
            flags.freeze(weights, members, self._hold_statistics)
        elif absent and isinstance(optimizer, torch.optim.LBFGS):
            self._warn("LBFGS was built without these weights, and cannot take more")
        elif not distributed.would_average(thawed):
            self._warn("DistributedDataParallel wrapped the model while they were frozen, and would not average them")
        else:
            flags.unfreeze(weights, thawed, members)
            optimizers.add(absent, {"": optimizer}, self._live_models())
        flags.settle(everything)
        flags.notify()

    def _warn(self, reason: str) -> None:
        """Not through `warnings`, which notebooks often silence, and which may be set to raise."""
        if not self._has_warned:
            remedy = "Stop the training, run `%unfreeze`, and build the optimizer and any wrapper again."
            print(
                f"gpumagic: {self._names} stays frozen and will NOT train, because {reason}. {remedy}", file=sys.stderr
            )
        self._has_warned = True


running: list[Schedule] = []
_hooks: list[Any] = []


def start(schedule: Schedule) -> None:
    running.extend([schedule] if schedule not in running else [])
    if not _hooks:
        _hooks.append(register_optimizer_step_post_hook(_after_step))


def cancel(ids: Iterable[int] | None = None) -> bool:
    """Take these parameters and modules, or all, out of their schedules. True if any was in one."""
    if not running:
        return False
    taken = None if ids is None else set(ids)
    touched = [schedule for schedule in running if taken is None or not schedule.ids.isdisjoint(taken)]
    for schedule in touched:
        schedule.ids -= schedule.ids if taken is None else taken
    running[:] = [schedule for schedule in running if not schedule.is_over]
    if not running and _hooks:  # Not from the hook itself: PyTorch is iterating over them then.
        _hooks.pop().remove()
    return bool(touched)


def remember(ids: set[int]) -> Callable[[], None]:
    """Returns a function that puts these parameters and modules back into the schedules that they are in now."""
    paused = [(schedule, schedule.ids & ids) for schedule in running if schedule.ids & ids]

    def resume() -> None:
        cancel(ids)
        for schedule, its in paused:
            schedule.ids |= its
            start(schedule)

    return resume


@hide_from_compiler
def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not running:
        return
    step = autograd.optimizer_step_code()
    if sum(frame.f_code is step for frame in call_stack.stack(sys._getframe())) == 1:  # One optimizer may wrap another.
        for schedule in running:
            schedule.count(optimizer)
        running[:] = [schedule for schedule in running if not schedule.is_over]
