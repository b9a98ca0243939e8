"""Freeze for a number of optimizer steps, with no change to the training loop."""

import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from gpumagic.control.freeze import flags
from gpumagic.control.module_tree import descendants
from gpumagic.control.selection import Selection
from gpumagic.internals import autograd, call_stack, modules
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
        self._loose = [weakref.ref(each.value) for each in selection.targets if not each.modules_above()]
        self._optimizer: weakref.ref[torch.optim.Optimizer] | None = None

    @property
    def is_over(self) -> bool:
        has_run_out = self.rhythm.trained is None and self.steps >= self.rhythm.frozen
        return (
            has_run_out
            or not self.ids
            or not any(reference() is not None for reference in (*self._models, *self._loose))
        )

    def count(self, optimizer: torch.optim.Optimizer) -> None:
        """The first optimizer to step that owns any of the parameters sets the pace, for as long as it lives."""
        owner = self._optimizer() if self._optimizer else None
        if owner is None and any(id(weight) in self.ids for weight in modules.parameters_of(optimizer)):
            self._optimizer, owner = weakref.ref(optimizer), optimizer
        if owner is optimizer:
            self.steps += 1
            position = self.steps % (self.rhythm.frozen + self.rhythm.trained) if self.rhythm.trained else self.steps
            if position in (0, self.rhythm.frozen):
                self._switch(to_frozen=position == 0)

    def _switch(self, to_frozen: bool) -> None:
        everything: list[nn.Module] = descendants(
            model for reference in self._models if (model := reference()) is not None
        )
        own = [weight for module in everything for weight in modules.parameters(module).values()]
        weights = [weight for weight in (*own, *(each() for each in self._loose)) if id(weight) in self.ids]
        members = [module for module in everything if id(module) in self.ids]
        if to_frozen:
            flags.freeze(weights, members, self._hold_statistics)
        else:
            flags.unfreeze(weights, [weight for weight in weights if flags.note_of(weight) == "was trainable"], members)
        flags.settle(everything)
        flags.notify()


running: list[Schedule] = []
_hooks: list[Any] = []


def start(schedule: Schedule) -> None:
    running.extend([schedule] if schedule not in running else [])
    if not _hooks:
        _hooks.append(register_optimizer_step_post_hook(_after_step))


def cancel(ids: Iterable[int] | None = None) -> bool:
    """Take these parameters and modules, or all, out of their schedules. True if any was in one."""
    taken = None if ids is None else set(ids) if running else set()
    touched = [each for each in running if taken is None or not each.ids.isdisjoint(taken)]
    for schedule in touched:
        schedule.ids -= schedule.ids if taken is None else taken
    running[:] = [each for each in running if not each.is_over]
    if not running and _hooks:  # Not from the hook itself: PyTorch is iterating over them then.
        _hooks.pop().remove()
    return bool(touched)


@hide_from_compiler
def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not running:
        return
    step = autograd.optimizer_step_code()
    if sum(frame.f_code is step for frame in call_stack.stack(sys._getframe())) == 1:  # One optimizer may wrap another.
        for schedule in running:
            schedule.count(optimizer)
        running[:] = [each for each in running if not each.is_over]
