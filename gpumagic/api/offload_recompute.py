"""Make a model fit: offload a part, or recompute its activations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from gpumagic.api.failures import keeps_nothing_on_failure
from gpumagic.api.model_parts import ModelChange, Part, as_change, find, split, surroundings_of, warned
from gpumagic.control import paths
from gpumagic.control.find_models import Surroundings
from gpumagic.control.freeze.optimizers import unwrapped
from gpumagic.control.module_tree import ControlError
from gpumagic.control.offload_recompute import class_swap, commands, optimizer_state
from gpumagic.control.paths import Target
from gpumagic.workspace import Workspace


@keeps_nothing_on_failure
def offload(
    *parts: Part | Optimizer,
    to: str | torch.device = "cpu",
    keep_output: bool = False,
    saved: bool = False,
    idle: bool = False,
    state: bool = False,
    undo: bool = False,
) -> ModelChange:
    """Run modules' forward and backward on another device. They still train, with the same optimizer.

    Outputs return to the caller's device unless `keep_output`. With `saved`, only saved activations move, and with
    `idle`, the weights move but come back for each call. Of an optimizer, the state moves, and with `state`,
    that of any optimizer that steps the modules.
    """
    return warned(offload_in(surroundings_of(Workspace.of_caller()), parts, to, keep_output, saved, idle, state, undo))


@keeps_nothing_on_failure
def recompute(
    *parts: Part, rows: int | None = None, layers: int | None = None, logits: int | None = None, undo: bool = False
) -> ModelChange:
    """Keep only each module's inputs, and run it again during backward.

    With `rows`, it takes so many rows of its batch at a time, in training and in inference. With `layers`, a
    `Sequential` keeps the input of each run of so many layers. With `logits`, a loss takes so many rows of the last
    layer's result at a time.
    """
    return warned(recompute_in(surroundings_of(Workspace.of_caller()), parts, rows, layers, logits, undo))


def offload_in(
    around: Surroundings,
    parts: Sequence[Any],
    to: str | torch.device,
    keep_output: bool,
    saved: bool,
    idle: bool,
    state: bool,
    undo: bool,
) -> ModelChange:
    if saved and keep_output:
        raise ControlError(
            "`--saved` leaves the computation, and so the output, where it is. Leave out `--keep-output`."
        )
    if idle and (saved or keep_output):
        raise ControlError("`--idle` moves only the weights. Leave out `--saved` and `--keep-output`.")
    if state and (saved or idle or keep_output or str(to) != "cpu"):
        raise ControlError("`--state` moves only the optimizer's state, to the CPU. Leave out the other options.")
    named = [_optimizer(around, given) for given in parts]
    optimizers = dict(filter(None, named))
    rest = [given for given, found in zip(parts, named, strict=True) if not found]
    if not parts:
        return _undo_or_list(around.models, around.optimizers, "offload", undo)
    if undo:
        return _undo_or_list(_targets(around, rest) if rest else [], optimizers, "offload", undo)
    if optimizers and (rest or saved or idle or keep_output or str(to) != "cpu"):
        raise ControlError("An optimizer's state can only wait on the CPU. Name it alone, without options.")
    if optimizers:
        return as_change(commands.offload_state(optimizers))
    targets = _targets(around, parts)
    if state:
        return as_change(commands.offload_state_of(targets))
    if saved:
        return as_change(commands.offload_saved(targets, to))
    wrappers = [
        wrapper for target in targets if target.modules_above() for wrapper in around.wrappers_of(target.model.value)
    ]
    return as_change(commands.offload(targets, to, keep_output, wrappers, idle))


def recompute_in(
    around: Surroundings, parts: Sequence[Part], rows: int | None, layers: int | None, logits: int | None, undo: bool
) -> ModelChange:
    if (rows or layers or logits) and not parts:
        raise ControlError("Name the module that should work in pieces, as in `model.encoder`.")
    if undo or not parts:
        return _undo_or_list(_targets(around, parts) if parts else around.models, {}, "recompute", undo)
    return as_change(commands.recompute(_targets(around, parts), rows, layers, logits))


def _optimizer(around: Surroundings, part: Any) -> tuple[str, Optimizer] | None:
    name, value = "the optimizer", part
    if isinstance(part, str):
        name, value = part, paths.value_at(part, around.namespace)
    return (name, inner) if issubclass(type(inner := unwrapped(value)), Optimizer) else None


def _targets(around: Surroundings, parts: Sequence[Part]) -> list[Target]:
    parts, base = split(parts, around)
    return find(parts, around, base if isinstance(parts[0], str) else None)


def _undo_or_list(targets: Sequence[Target], optimizers: dict[str, Optimizer], kind: str, undo: bool) -> ModelChange:
    if undo:
        return as_change(commands.undo(targets, kind, optimizers))
    found = [
        f"`{path}`: {', '.join(class_swap.describe(module))}" for path, module in commands.in_force_under(targets, kind)
    ]
    found += [
        f"`{name}`: state on cpu" for name, optimizer in optimizers.items() if optimizer_state.is_offloaded(optimizer)
    ]
    return ModelChange(f"`%{kind}` is in force on:" if found else f"`%{kind}` is not in force anywhere.", tuple(found))
