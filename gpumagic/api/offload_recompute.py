"""Make a model fit: offload a part, or recompute its activations."""

from collections.abc import Sequence

import torch

from gpumagic.api.failures import keeps_nothing_on_failure
from gpumagic.api.model_parts import Change, Part, as_change, find, split, surroundings_of, warned
from gpumagic.api.workspace import Workspace
from gpumagic.control.find_models import Surroundings
from gpumagic.control.module_tree import ControlError
from gpumagic.control.offload_recompute import class_swap, commands
from gpumagic.control.paths import Target


@keeps_nothing_on_failure
def offload(
    *parts: Part, to: str | torch.device = "cpu", keep_output: bool = False, saved: bool = False, undo: bool = False
) -> Change:
    """Run modules' forward and backward on another device. They still train, with the same optimizer.

    Outputs return to the caller's device unless `keep_output`. With `saved`, only saved activations move.
    """
    return warned(offload_in(surroundings_of(Workspace.of_caller()), parts, to, keep_output, saved, undo))


@keeps_nothing_on_failure
def recompute(*parts: Part, rows: int | None = None, undo: bool = False) -> Change:
    """Keep only each module's inputs, and run it again during backward.

    With `rows`, it takes so many rows of its batch at a time, in training and in inference.
    """
    return warned(recompute_in(surroundings_of(Workspace.of_caller()), parts, rows, undo))


def offload_in(
    around: Surroundings, parts: Sequence[Part], to: str | torch.device, keep_output: bool, saved: bool, undo: bool
) -> Change:
    if saved and keep_output:
        raise ControlError(
            "`--saved` leaves the computation, and so the output, where it is. Leave out `--keep-output`."
        )
    if undo or not parts:
        return _undo_or_list(around, parts, "offload", undo)
    targets = _targets(around, parts)
    if saved:
        return as_change(commands.offload_saved(targets, to))
    wrappers = [each for target in targets if target.modules_above() for each in around.wrappers_of(target.model.value)]
    return as_change(commands.offload(targets, to, keep_output, wrappers))


def recompute_in(around: Surroundings, parts: Sequence[Part], rows: int | None, undo: bool) -> Change:
    if rows is not None and not parts:
        raise ControlError("Name the module that should take its rows in pieces, as in `model.encoder`.")
    if undo or not parts:
        return _undo_or_list(around, parts, "recompute", undo)
    return as_change(commands.recompute(_targets(around, parts), rows))


def _targets(around: Surroundings, parts: Sequence[Part]) -> list[Target]:
    parts, base = split(parts, around)
    return find(parts, around, base if isinstance(parts[0], str) else None)


def _undo_or_list(around: Surroundings, parts: Sequence[Part], kind: str, undo: bool) -> Change:
    if undo:
        return as_change(commands.undo(_targets(around, parts) if parts else around.models, kind))
    found = [
        f"`{path}`: {', '.join(class_swap.describe(module))}"
        for path, module in commands.in_force_under(around.models, kind)
    ]
    return Change(f"`%{kind}` is in force on:" if found else f"`%{kind}` is not in force anywhere.", tuple(found))
