"""Freeze and unfreeze a selection, and tell what came of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gpumagic.control.freeze import adapters, fixed_graphs, flags, freeze_warnings, optimizers, running_stats, schedules
from gpumagic.control.freeze.schedules import Rhythm, Schedule
from gpumagic.control.module_tree import ControlError, between_backward_passes, count, paths_in, size_of
from gpumagic.control.path_names import in_words
from gpumagic.control.paths import Target
from gpumagic.control.selection import Selection
from gpumagic.internals import modules
from gpumagic.record.units import plural, size


@dataclass(frozen=True)
class CommandResult:
    headline: str
    details: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    parameters: int = 0
    """How many numbers changed from trainable to frozen, or back."""
    gradient_bytes: int = 0


@dataclass(frozen=True)
class Context:
    optimizers: Mapping[str, Optimizer] = field(default_factory=dict)
    wrappers: Sequence[Target] = ()
    """Models that contain the selection, though its paths do not pass through them."""


def freeze(
    selection: Selection, context: Context, live_stats: bool = False, rhythm: Rhythm | None = None
) -> CommandResult:
    models = {model: selection.everything_in(model) for model in selection.models}
    for model in models:
        fixed_graphs.refuse_what_cannot_be_held(model, selection.members, live_stats)
    changed = {key: weight for key, weight in selection.weights.items() if weight.requires_grad}
    with between_backward_passes():
        freed = sum(size_of(weight.grad) for weight in selection.weights.values() if weight.grad is not None)
        ended = schedules.cancel([*selection.weights, *map(id, selection.members)])
        flags.freeze(selection.weights.values(), selection.members, not live_stats)
    flags.settle(module for members in models.values() for module in members)
    total, names = sum(map(count, changed.values())), _named(selection)
    if changed:
        headline = f"Froze {names}: {plural(total, 'parameter')}."
    else:
        headline = f"{names}: nothing trainable was left to freeze."
    details = [f"Freed {size(freed)} of gradients."] if freed else []
    details += _statistics(selection.members, live_stats)
    for name, optimizer in context.optimizers.items():
        if left := state_bytes(optimizer, changed):
            details.append(f"`{name}` keeps {size(left)} of state for them, ready for when they train again.")
    if tied := _tied(selection, models, changed):
        details.append(f"Frozen along with them, because they are tied: {in_words(tied)}.")
    warnings = (
        list(freeze_warnings.after_freezing(models, context.wrappers, changed, context.optimizers)) if changed else []
    )
    if rhythm:
        schedules.start(Schedule(selection, rhythm, not live_stats))
        then = f"trains for {rhythm.trained:,}, and so on until `%unfreeze`" if rhythm.trained else "trains again"
        details.append(f"It stays frozen for {plural(rhythm.frozen, 'optimizer step')}, then {then}.")
        if _missing(selection.weights.values(), context.optimizers):
            details.append("An optimizer that is built without them gets them when they thaw, at its learning rate.")
    elif ended:
        details.append("Their schedule has ended.")
    flags.notify()
    return CommandResult(headline, tuple(details), tuple(warnings), total, freed)


def unfreeze(
    selection: Selection,
    context: Context,
    everything: bool = False,
    into: Mapping[str, Optimizer] | None = None,
    rate: float | None = None,
) -> CommandResult:
    """The weights join an optimizer of `into`. By default, those that thaw join one that has a part of their model."""
    models = [model.value for model in selection.models]
    owners = optimizers.having_part_of(models, context.optimizers) if into is None else into
    found, advice = [], []
    for target, weights in _by_target(selection):
        is_new = not everything and flags.were_never_frozen_here(weights)
        command = adapters.command_to_train(target) if is_new else None
        if command:
            advice.append(command)
        found += flags.to_thaw(weights, everything or (is_new and not command))
    thawed = list({id(weight): weight for weight in found}.values())
    freeze_warnings.check_ranks_stay_together([*selection.models, *context.wrappers], thawed)
    name = next((name for name, optimizer in owners.items() if isinstance(optimizer, torch.optim.LBFGS)), None)
    if name and (into or rate is not None):
        raise ControlError(f"`{name}` is an LBFGS, which cannot take more parameters. Unfreeze, and create it again.")
    if rate is not None and not owners:
        names = in_words(selected.path for selected in selection.models)
        raise ControlError(
            f"No optimizer has a part of {names}, so there is nothing to "
            "give a rate to. Name one with `--optimizer`, or unfreeze first and create the optimizer then."
        )
    ended = schedules.cancel([*selection.weights, *map(id, selection.members)])
    held = sum(map(running_stats.would_move, selection.members))
    flags.unfreeze(selection.weights.values(), thawed, selection.members)
    flags.settle(module for model in selection.models for module in selection.everything_in(model))
    total, names = sum(map(count, thawed)), _named(selection)
    headline = f"Unfroze {names}: {plural(total, 'parameter')}." if thawed else f"{names}: nothing to unfreeze."
    details = [f"The running statistics of {plural(held, 'layer')} follow `train()` again."] if held else []
    if ended:
        details.append("Their schedule has ended.")
    details += advice
    if not advice and (kept := flags.to_thaw(selection.weights.values(), everything=True)):
        details.append(
            f"{plural(sum(map(count, kept)), 'parameter')} that gpumagic did not freeze stay frozen. `--all` "
            "unfreezes them."
        )
    trainable = [weight for weight in selection.weights.values() if weight.requires_grad]
    owners = {name: optimizer for name, optimizer in owners.items() if not isinstance(optimizer, torch.optim.LBFGS)}
    if rate is not None:
        joining = trainable
    else:
        joining = _missing(trainable, into) if into else _missing(thawed, context.optimizers)
    if joining and (places := optimizers.add(joining, owners, models, rate)):
        how = "They follow its scheduler." if rate is not None else "`--lr` gives them another."
        details.append(f"Added {plural(len(joining), 'tensor')} to {optimizers.in_words(places)}. {how}")
    warnings = []
    if into is None and context.optimizers and (absent := _missing(trainable, context.optimizers)):
        remedy = f"Add `--optimizer {next(iter(owners))}` to put them in." if owners else "Create one for them."
        warnings.append(f"No optimizer has {len(absent):,} of these tensors, so they will not learn. {remedy}")
    flags.notify()
    return CommandResult(headline, tuple(details), tuple(warnings), total)


def undo_for(selection: Selection) -> Callable[[], None]:
    """A function that gives the selection its present flags, holds and schedules again. It keeps no model alive."""
    loose = [target.value for target in selection.targets if not target.modules_above()]
    owners = [
        target.parent.value for target in selection.targets if target.parent and modules.is_module(target.parent.value)
    ]
    tied = [
        module
        for model in selection.models
        for module in selection.everything_in(model)
        if running_stats.renormalises(module)
    ]
    before = flags.Snapshot([*selection.members, *owners, *tied], loose)
    resume = schedules.remember(ids := {*selection.weights, *map(id, selection.members)})

    def undo() -> None:
        before.restore(ids)
        resume()
        flags.notify()

    return undo


def state_bytes(optimizer: Optimizer, weights: Mapping[int, Any]) -> int:
    states = (state for weight, state in optimizer.state.items() if id(weight) in weights and isinstance(state, dict))
    return sum(size_of(value) for state in states for value in state.values() if isinstance(value, torch.Tensor))


def _named(selection: Selection) -> str:
    return in_words(selection.paths)


def _by_target(selection: Selection) -> list[tuple[Target, list[Any]]]:
    """Each path is unfrozen by its own history."""
    if len(selection.targets) == 1:
        return [(selection.targets[0], list(selection.weights.values()))]
    outermost = set(selection.paths)
    covers = ((target, Selection.of([target]).weights) for target in selection.targets if target.path in outermost)
    return [(target, [weight for key, weight in cover.items() if key in selection.weights]) for target, cover in covers]


def _statistics(members: Sequence[nn.Module], are_live: bool) -> list[str]:
    holdable = list(filter(running_stats.can_hold, members))
    layers = sum(map(running_stats.has_statistics, holdable))
    how = "keep updating." if are_live else "are held still, even through `train()`. `--live-stats` lets them update."
    found = [f"The running statistics of {plural(layers, 'layer')} {how}"] if layers else []
    if (others := len(holdable) - layers) and not are_live:
        which = plural(others, "other layer" if layers else "layer")
        found.append(f"If a forward pass changes the buffers of {which}, that is undone.")
    return found


def _tied(selection: Selection, models: Mapping[Target, Sequence[nn.Module]], changed: Mapping[int, Any]) -> list[str]:
    chosen = {id(module) for module in selection.members} | {
        id(target.parent.value) for target in selection.targets if target.parent and id(target.value) in changed
    }
    found = []
    for model, members in models.items():
        outside = (module for module in members if id(module) not in chosen)
        sharing = {
            id(module)
            for module in outside
            if not changed.keys().isdisjoint(map(id, modules.parameters(module).values()))
        }
        if sharing:
            for path, module in paths_in(model.value, model.path):
                if id(module) in sharing:
                    found += [
                        path + step for step, weight in modules.members(module, "_parameters") if id(weight) in changed
                    ]
    return found


def _missing(weights: Iterable[Any], owners: Mapping[str, Optimizer]) -> list[Any]:
    return optimizers.missing(weights, owners.values())
