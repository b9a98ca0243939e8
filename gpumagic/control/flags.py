"""Freeze and unfreeze, remembering what was there before."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Literal

from torch import nn

from gpumagic.control import stillness
from gpumagic.control.tree import can_train

_NOTE = "_gpumagic_freeze"
Note = Literal["was trainable", "was frozen", "restored", "thawed"]
"""Kept on the parameter itself. The last two make a second `%unfreeze` the same as the first."""

listeners: weakref.WeakSet[Callable[[], None]] = weakref.WeakSet()
"""Called after every change that gpumagic makes to a model."""


def notify() -> None:
    for listener in list(listeners):
        listener()


def note_of(weight: Any) -> Note | None:
    note: Note | None = weight.__dict__.get(_NOTE)
    return note


def freeze(weights: Iterable[Any], members: Iterable[nn.Module], hold_statistics: bool) -> None:
    for weight in weights:
        # Assignment, because lazy parameters refuse `requires_grad_()`.
        if weight.requires_grad:
            weight.requires_grad, weight.__dict__[_NOTE] = False, "was trainable"
        elif weight.__dict__.get(_NOTE) != "was trainable":
            weight.__dict__[_NOTE] = "was frozen"
        weight.grad = None  # Optimizers and clipping look at the gradient, not at the flag.
    for module in filter(stillness.can_hold, members):
        stillness.hold(module) if hold_statistics else stillness.release(module)


def to_thaw(weights: Iterable[Any], everything: bool) -> list[Any]:
    """Those that gpumagic froze; or where it never froze any, or with `everything`, all that can be trained."""
    weights = list(weights)
    everything = everything or all(note_of(weight) in (None, "thawed") for weight in weights)
    frozen = (weight for weight in weights if not weight.requires_grad and can_train(weight))
    return [weight for weight in frozen if everything or note_of(weight) == "was trainable"]


def unfreeze(weights: Iterable[Any], thawed: Iterable[Any], members: Iterable[nn.Module]) -> None:
    for weight in thawed:
        weight.requires_grad = True
        if weight.__dict__.get(_NOTE) != "was trainable":
            weight.__dict__[_NOTE] = "thawed"
    for weight in weights:
        if weight.__dict__.get(_NOTE) in ("was trainable", "was frozen"):
            weight.__dict__[_NOTE] = "restored"
    for module in filter(stillness.is_held, members):
        stillness.release(module)


def settle(members: Iterable[nn.Module]) -> None:
    """Call after flags changed, with every module of the model: a weight may be tied to an embedding's."""
    for module in filter(stillness.renormalises, members):
        stillness.follow_weight(module)


class Snapshot:
    """Flags and holds as they are now. It keeps no parameter alive: each is found again through its module."""

    def __init__(self, members: Iterable[nn.Module], loose: Iterable[Any] = ()) -> None:
        self._modules = [
            (weakref.ref(module), stillness.is_held(module), [_state(weight) for weight in module._parameters.values()])
            for module in members
        ]
        self._loose = [(weakref.ref(weight), _state(weight)) for weight in loose]

    def restore(self, only: set[int] | None = None) -> None:
        """`only` has the ids of the parameters and modules to restore."""
        members = []
        pairs = [(reference(), state) for reference, state in self._loose]
        for reference, was_held, states in self._modules:
            if (module := reference()) is not None:
                members.append(module)
                pairs += zip(module._parameters.values(), states, strict=False)
                if was_held != stillness.is_held(module) and (only is None or id(module) in only):
                    stillness.hold(module) if was_held else stillness.release(module)
        for weight, state in pairs:
            if weight is not None and state and _state(weight) != state and (only is None or id(weight) in only):
                weight.requires_grad, weight.grad = state[0], weight.grad if state[0] else None
                weight.__dict__.update({_NOTE: state[1]}) if state[1] else weight.__dict__.pop(_NOTE, None)
        settle(members)


def _state(weight: Any) -> tuple[bool, Note | None] | None:
    return None if weight is None else (weight.requires_grad, weight.__dict__.get(_NOTE))
