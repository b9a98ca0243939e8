"""What the panel's buttons do to a model, and the warnings that hold for it now."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from gpumagic.control.find_models import Surroundings
from gpumagic.control.freeze import actions, adapters, flags, freeze_warnings, optimizers
from gpumagic.control.freeze.model_state import ModelState
from gpumagic.control.freeze.panel_rows import HELD_WHILE_TRAINING, MOVING, NO_OPTIMIZER, OLD_GRADIENTS, alerts_in
from gpumagic.control.module_tree import ControlError, between_backward_passes
from gpumagic.control.path_names import in_words
from gpumagic.control.paths import Target
from gpumagic.control.selection import Selection
from gpumagic.internals import tensors
from gpumagic.record.units import plural

_NEED_THEIR_STATE = (torch.optim.LBFGS, torch.optim.Adagrad)


def switch(model: ModelState, row: int, to_frozen: bool, around: Surroundings) -> Callable[[], None]:
    """Returns the undo."""
    selection = Selection.of([model.target(row)])
    undo, context = actions.undo_for(selection), actions.Context(around.optimizers, _wrappers(model, around))
    if to_frozen:
        actions.freeze(selection, context)
    else:  # A click on a frozen row must do something, whoever froze it.
        was_ours = any(flags.note_of(weight) == "was trainable" for weight in selection.weights.values())
        if not was_ours and (parts := adapters.parts_in(selection.targets[0])):
            selection = Selection.of(
                [Target(selection.targets[0].path, module, selection.targets[0]) for module in parts]
            )
        actions.unfreeze(selection, context, everything=not was_ours, into={})
    return undo


def add_to_optimizer(model: ModelState, row: int, around: Surroundings) -> str:
    """Each weight to the one that has its nearest neighbour. Returns what was done."""
    trainable = {id(weight): weight for weight in model.weights(row) if weight.requires_grad}
    absent, root = optimizers.missing(trainable.values(), around.optimizers.values()), model.target(0).value
    if not (owners := optimizers.having_part_of([root], around.optimizers)):
        raise ControlError(f"No optimizer has any parameter of `{model.path}`. Create it again, from this model.")
    if name := next((name for name, optimizer in owners.items() if isinstance(optimizer, torch.optim.LBFGS)), None):
        raise ControlError(f"`{name}` is an LBFGS, which cannot take more parameters. Create it again.")
    places = optimizers.add(absent, owners, [root])
    done = f"Added {plural(len(absent), 'tensor')} to {optimizers.in_words(places)}."
    if len({place.name for place in places}) > 1 or model.state(row) != "trainable":
        return done
    return f"{done} The line for that is `%unfreeze {model.path_of(row)} --optimizer {places[0].name}`."


def release_frozen(model: ModelState, around: Surroundings) -> str:
    """The gradients and the optimizer state of the frozen parameters. Returns what was done."""
    frozen = [weight for weight in model.weights() if not weight.requires_grad]
    kept = []
    with between_backward_passes():
        for weight in frozen:
            tensors.drop_gradient(weight)
        for name, optimizer in around.optimizers.items():
            if not isinstance(optimizer, _NEED_THEIR_STATE):
                _drop_state(optimizer, frozen)
            elif any(weight in optimizer.state for weight in frozen):
                kept.append(f" `{name}` cannot run without its state, so that stays.")
    return "Released. If those parameters train again, their momentum starts from zero." + "".join(kept)


def _drop_state(optimizer: Optimizer, weights: list[Any]) -> None:
    for weight in weights:
        optimizer.state.pop(weight, None)


def standing_warnings(model: ModelState, around: Surroundings) -> Iterator[str]:
    """They follow from the state, so they last for as long as it does."""
    alerts = alerts_in(model, 0)
    if unowned := alerts[NO_OPTIMIZER]:
        names = in_words(map(model.path_of, _outermost(model, set(unowned))))
        yield (
            f"No optimizer has {names}. Those parameters get gradients, but they will not learn."
            if model.needed_state
            else f"None of your optimizers has a parameter of `{model.path}`. "
            "If it should learn, create the optimizer again."
        )
    if stale := alerts[OLD_GRADIENTS]:
        yield (
            f"Old gradients can still move {in_words(map(model.path_of, _outermost(model, set(stale))))}, because an "
            "optimizer goes by `.grad`, not by the flag. `%freeze` on those paths removes them."
        )
    if moving := alerts[MOVING]:
        yield (
            f"The running statistics of {in_words(map(model.path_of, moving))} still move in training mode, "
            "although the weights are frozen. `%freeze` on those paths holds them still."
        )
    if held := alerts[HELD_WHILE_TRAINING]:
        yield (
            f"The running statistics of {in_words(map(model.path_of, held))} are held still, although the "
            "weights train. `%unfreeze` on those paths lets them move."
        )
    if frozen := {id(weight): weight for weight in model.weights() if not weight.requires_grad}:
        root = model.target(0)
        members = [each for part in model.parts if (each := part.reference()) is not None]
        yield from freeze_warnings.after_freezing({root: members}, _wrappers(model, around), frozen, around.optimizers)


def _outermost(model: ModelState, weights: set[int]) -> Iterator[int]:
    """The fewest rows that have exactly these parameters."""
    pending = [0]
    while pending:
        row = pending.pop()
        inside = [len(model.parts) + inner in weights for inner in model.span(row)]
        if inside and all(inside):
            yield row
        elif any(inside):
            pending += model.children(row)[::-1]


def _wrappers(model: ModelState, around: Surroundings) -> list[Any]:
    return around.wrappers_of(model.target(0).value)
