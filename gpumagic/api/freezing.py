"""Freeze and unfreeze parts of a model."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim import Optimizer

from gpumagic.api.failures import keeps_nothing_on_failure
from gpumagic.api.model_parts import ModelChange, Part, as_change, find, split, surroundings_of, warned
from gpumagic.control.find_models import Surroundings
from gpumagic.control.freeze import actions, optimizers
from gpumagic.control.freeze.schedules import Rhythm
from gpumagic.control.module_tree import ControlError
from gpumagic.control.selection import Selection
from gpumagic.workspace import Workspace


@keeps_nothing_on_failure
def freeze(
    *parts: Part,
    exclude: Part | Sequence[Part] = (),
    live_stats: bool = False,
    steps: int | None = None,
    alternate: int | tuple[int, int] | None = None,
) -> ModelChange:
    """Freeze modules, parameters or paths: `freeze(model.a)`, `freeze("model.a")` or `freeze(model, "a", "**.bias")`.

    `steps=N` freezes for N optimizer steps. `alternate=(N, M)` freezes for N and trains for M, again and again.
    """
    around = surroundings_of(Workspace.of_caller())
    return warned(freeze_in(around, select(around, parts, exclude), live_stats, rhythm_of(steps, alternate)))


@keeps_nothing_on_failure
def unfreeze(
    *parts: Part,
    exclude: Part | Sequence[Part] = (),
    all: bool = False,
    optimizer: Optimizer | None = None,
    lr: float | None = None,
) -> ModelChange:
    """Restore what gpumagic froze there. With `all`, or where it froze nothing, make everything trainable.

    They join the group of their nearest neighbours in `optimizer`, or in the model's own. With `lr`, they get a
    group of their own at that rate, which follows the scheduler.
    """
    around = surroundings_of(Workspace.of_caller())
    return warned(unfreeze_in(around, select(around, parts, exclude), all, optimizer, lr))


@contextmanager
def frozen(*parts: Part, exclude: Part | Sequence[Part] = (), live_stats: bool = False) -> Iterator[ModelChange]:
    """Frozen for a `with` block, and then exactly as before, even after an error."""
    with ExitStack() as undo:
        yield warned(_freeze_here(parts, exclude, live_stats, undo), depth=4)


@keeps_nothing_on_failure
def _freeze_here(
    parts: Sequence[Part], exclude: Part | Sequence[Part], live_stats: bool, undo: ExitStack
) -> ModelChange:
    around = surroundings_of(Workspace.of_caller())
    return freeze_for_now(around, select(around, parts, exclude), live_stats, None, undo)


def select(around: Surroundings, parts: Sequence[Part], exclude: Part | Sequence[Part]) -> Selection:
    parts, base = split(parts, around)
    excluded: Any = exclude if isinstance(exclude, list | tuple) else [exclude]
    return Selection.of(find(parts, around, base if isinstance(parts[0], str) else None), find(excluded, around, base))


def rhythm_of(steps: int | None, alternate: int | tuple[int, int] | None) -> Rhythm | None:
    if steps is not None and alternate is not None:
        raise ControlError("Freeze either for a number of steps or in alternation, not both.")
    turns = alternate if isinstance(alternate, tuple) else (alternate, alternate)
    counts = (steps,) if alternate is None else turns
    if counts == (None,):
        return None
    if len(counts) > 2 or not counts or any(type(count) is not int or count < 1 for count in counts):
        raise ControlError(
            f"A schedule counts optimizer steps: use whole numbers of 1 or more, not {steps or alternate!r}."
        )
    return Rhythm(*counts)


def freeze_in(around: Surroundings, selection: Selection, live_stats: bool, rhythm: Rhythm | None) -> ModelChange:
    return as_change(actions.freeze(selection, _context(around, selection), live_stats, rhythm))


def unfreeze_in(
    around: Surroundings, selection: Selection, everything: bool, optimizer: Optimizer | None, rate: float | None
) -> ModelChange:
    if rate is not None and not (isinstance(rate, int | float) and 0 < rate < math.inf):
        raise ControlError(f"The learning rate should be a number above 0, such as 1e-5, not {rate!r}.")
    optimizer = optimizers.unwrapped(optimizer)
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise ControlError(f"Expected an optimizer, not {type(optimizer).__name__}. Nothing was changed.")
    name = next((name for name, known in around.optimizers.items() if known is optimizer), "the optimizer")
    return as_change(
        actions.unfreeze(
            selection, _context(around, selection), everything, {name: optimizer} if optimizer else None, rate
        )
    )


def freeze_for_now(
    around: Surroundings, selection: Selection, live_stats: bool, rhythm: Rhythm | None, undo: ExitStack
) -> ModelChange:
    """Closing `undo` ends it. Only what was selected is put back, so other changes in between stay."""
    undo.callback(actions.undo_for(selection))
    return freeze_in(around, selection, live_stats, rhythm)


def _context(around: Surroundings, selection: Selection) -> actions.Context:
    return actions.Context(
        around.optimizers, [target for model in selection.models for target in around.wrappers_of(model.value)]
    )
