"""Offload and recompute submodules. Everything is checked before anything changes."""

import gc
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gpumagic.control import paths
from gpumagic.control.freeze import flags
from gpumagic.control.freeze.actions import CommandResult, state_bytes
from gpumagic.control.module_tree import ControlError, descendants, is_a, paths_in, size_of, weights_of
from gpumagic.control.offload_recompute import class_swap, logits_in_pieces, optimizer_state
from gpumagic.control.offload_recompute.offloading import Offload
from gpumagic.control.path_names import in_words
from gpumagic.control.paths import Target
from gpumagic.control.selection import Selection
from gpumagic.internals import modules
from gpumagic.internals.host_limit import host_room
from gpumagic.record.units import listing, plural, size

_CPU = torch.device("cpu")
_REPLICATING = ("DataParallel", "DistributedDataParallel")
_PARALLEL = (*_REPLICATING, "FullyShardedDataParallel", "FSDPModule")
_UNDONE: dict[str, dict[str, Any]] = {
    "offload": {"offload": None, "saved_on": None, "state_waits": False},
    "recompute": {"recompute": False, "rows": None, "layers": None, "logits": None},
}


def recompute(targets: Sequence[Target], rows: int | None, layers: int | None, logits: int | None) -> CommandResult:
    for name, count in (("rows", rows), ("layers", layers), ("logits", logits)):
        if count is not None and (type(count) is not int or count < 1):
            raise ControlError(f"The {name} should be a whole number of 1 or more, not {count!r}.")
    if [rows, layers, logits].count(None) < 2:
        raise ControlError("Give only one of `--rows`, `--layers` and `--logits`. Give the others to other modules.")
    chosen = _callable_parts(targets, "recompute")
    if logits:
        return _put_off_logits(chosen, logits)
    if layers:
        for target in chosen:
            if inspect.unwrap(type(target.value).forward) is not nn.Sequential.forward:
                raise ControlError(
                    f"`{target.path}` is no plain `nn.Sequential`, so leave out `--layers`, and name its blocks."
                )
    settings = {"recompute": True, "rows": rows, "layers": layers}
    changed = [target for target in chosen if class_swap.change(target.value, **settings, path=target.path)]
    flags.notify()
    if not changed:
        return CommandResult(f"{_named(chosen)}: already recomputed.")
    if rows:
        takes = f"{_named(chosen)} now {'takes' if len(chosen) == 1 else 'take'} {plural(rows, 'row')} at a time."
        return CommandResult(takes, ("The first call raises an error if the rows of a batch affect each other there.",))
    if layers:
        return CommandResult(f"Recomputing {_named(chosen)} in runs of {plural(layers, 'layer')}.")
    detail = "Each keeps only its inputs, and runs forward again during backward. Backward checks that both runs agree."
    is_alone = len(chosen) == 1 and chosen[0].value is list(paths.through_wrappers(chosen[0].model))[-1].value
    warning = f"Recomputing a whole model at once saves next to nothing. Name its blocks, as in `{chosen[0].path}.*`."
    return CommandResult(f"Recomputing {_named(chosen)}.", (detail,), (warning,) if is_alone else ())


def _put_off_logits(chosen: Sequence[Target], rows: int) -> CommandResult:
    if empty := [target for target in chosen if not logits_in_pieces.widest_layer(target.value)]:
        raise ControlError(f"There is no linear layer in {_named(empty)}. Name the module that makes the logits.")
    for target in chosen:
        class_swap.change(target.value, logits=rows, path=target.path)
    flags.notify()
    detail = "That goes for `cross_entropy`, `nll_loss` and `argmax`. Other uses of the logits compute all of them."
    return CommandResult(f"A loss now takes the logits of {_named(chosen)} {plural(rows, 'row')} at a time.", (detail,))


def offload_saved(targets: Sequence[Target], to: str | torch.device) -> CommandResult:
    device, chosen = _destination(to), _callable_parts(targets, "offload")
    for target in chosen:
        class_swap.change(target.value, saved_on=device, path=target.path)
    flags.notify()
    return CommandResult(f"The activations that {_named(chosen)} saves for backward now wait on {device}.")


def offload(
    targets: Sequence[Target],
    to: str | torch.device,
    keep_output: bool,
    wrappers: Sequence[Target],
    is_idle: bool = False,
) -> CommandResult:
    device, chosen = _destination(to), _callable_parts(targets, "offload")
    optimizers = _optimizers_of(Selection.of(chosen).weights)
    for target in chosen:
        _check_movable(target, chosen, wrappers)
    _check_optimizers(optimizers, device, Selection.of(chosen).weights)
    needed = _bytes_to_move(chosen, optimizers, device)
    _check_room(device, needed)
    for target in chosen:
        inner = [found.home for module in descendants([target.value]) if (found := class_swap.in_force(module).offload)]
        home = next(
            (
                where
                for where in (*inner, *(tensor.device for tensor in _state_of(target.value)))
                if where not in (None, device)
            ),
            None,
        )
        for module in descendants([target.value]):
            class_swap.change(module, offload=None)
        _move(target.value, device, optimizers)
        class_swap.change(target.value, offload=Offload(device, home, keep_output, is_idle))
    flags.notify()
    details = [f"Moved {size(needed)} of weights, gradients and optimizer state."] if needed else []
    if is_idle:
        return CommandResult(f"The weights of {_named(chosen)} now wait on {device} between calls.", tuple(details))
    details.append(
        f"Outputs stay on {device}, so the loss must be computed there."
        if keep_output
        else "Outputs go back to the caller's device."
    )
    return CommandResult(
        f"{_named(chosen)} now {'runs' if len(chosen) == 1 else 'run'} on {device}, forward and backward.",
        tuple(details),
    )


def offload_state(optimizers: dict[str, Optimizer]) -> CommandResult:
    for name, optimizer in optimizers.items():
        optimizer_state.check(name, optimizer)
    needed = 0
    for optimizer in optimizers.values():
        if not optimizer_state.is_offloaded(optimizer):
            weights = {id(weight): weight for weight in modules.parameters_of(optimizer) if weight.is_cuda}
            needed += state_bytes(optimizer, weights)
    _check_room(_CPU, needed)
    for optimizer in optimizers.values():
        optimizer_state.offload(optimizer)
    detail = "Each step brings it to the GPU, for a few weights at a time."
    return CommandResult(f"The state of {in_words(optimizers)} now waits on the CPU.", (detail,))


def offload_state_of(targets: Sequence[Target]) -> CommandResult:
    chosen = _callable_parts(targets, "offload")
    for target in chosen:
        class_swap.change(target.value, state_waits=True, path=target.path)
        optimizer_state.follow(target.value)
    flags.notify()
    return CommandResult(
        f"The state of every optimizer that steps {_named(chosen)} waits on the CPU from its next step."
    )


def undo(targets: Sequence[Target], kind: str, stepping: dict[str, Optimizer]) -> CommandResult:
    """Undo `kind`, which is "offload" or "recompute", at and under the targets, and on the optimizers in `stepping`."""
    found = dict(in_force_under(targets, kind))
    moving = [
        (module, offload.home)
        for module in found.values()
        if kind == "offload" and (offload := class_swap.in_force(module).offload) and offload.home
    ]
    optimizers = _optimizers_of(weights_of(descendants(module for module, _ in moving))) if moving else []
    for home in {home for _, home in moving}:
        _check_room(
            home, _bytes_to_move([Target("", module) for module, its in moving if its == home], optimizers, home)
        )
    followed = [module for module in found.values() if kind == "offload" and class_swap.in_force(module).state_waits]
    if followed:
        for optimizer in _optimizers_of(weights_of(descendants(followed))):
            if optimizer_state.is_offloaded(optimizer):
                optimizer_state.undo(optimizer)
    for module in followed:
        optimizer_state.stop_following(module)
    for module in found.values():
        class_swap.change(module, **_UNDONE[kind])
    for module, home in moving:
        _move(module, home, optimizers)
    names = [name for name, optimizer in stepping.items() if optimizer_state.is_offloaded(optimizer)]
    for name in names:
        optimizer_state.undo(stepping[name])
    flags.notify()
    names = [*found, *names]
    return CommandResult(f"Undid `%{kind}` on {in_words(names)}." if names else f"There is no `%{kind}` to undo there.")


def in_force_under(targets: Sequence[Target], kind: str) -> Iterator[tuple[str, nn.Module]]:
    for target in targets:
        if not modules.is_module(target.value):
            continue
        for path, module in paths_in(target.value, target.path):
            found = class_swap.in_force(module)
            if any(getattr(found, name) for name in _UNDONE[kind]):
                yield path, module


def _named(targets: Sequence[Target]) -> str:
    return in_words(target.path for target in targets)


def _callable_parts(targets: Sequence[Target], verb: str) -> list[Target]:
    """A list of layers stands for the layers, and a wrapper for what it wraps. Of nested parts, the outer is kept."""
    pending, found = list(targets), []
    for target in pending:
        if not modules.is_module(target.value):
            continue
        target = next(
            (
                wrapper
                for wrapper in paths.through_wrappers(target)
                if not is_a(wrapper.value, *_REPLICATING, "OptimizedModule")
            ),
            target,
        )
        if modules.forward_of(type(target.value)) is nn.Module.forward and "forward" not in target.value.__dict__:
            pending += (member for _, member in paths.members(target))
        elif "forward" in target.value.__dict__ or is_a(target.value, "ScriptModule"):
            raise ControlError(
                f"Cannot {verb} `{target.path}`: it is scripted, or another library has replaced its `forward`. Name "
                "its parent, or undo that."
            )
        elif is_a(target.value, "NonDynamicallyQuantizableLinear"):
            raise ControlError(
                f"Cannot {verb} `{target.path}`: its attention uses its weights without calling it. Name the attention."
            )
        else:
            found.append(target)
    if not found:
        raise ControlError(
            f"Cannot {verb} {_named(targets)}: only a module with a `forward` can be. Name the module instead."
        )
    outermost = set(Selection.of(found).paths)
    return list({id(target.value): target for target in found if target.path in outermost}.values())


def _destination(to: str | torch.device) -> torch.device:
    try:
        device = torch.device(to)
    except (RuntimeError, TypeError):
        raise ControlError(f"`{to}` is not a device. Use `cpu`, or a GPU such as `cuda:1`.") from None
    if device.type == "cpu":
        return _CPU
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    if (device.index or 0) >= gpus:
        choices = listing(["cpu", *(f"cuda:{gpu}" for gpu in range(torch.cuda.device_count()))], 17)
        raise ControlError(f"There is no {device} to offload to. This machine has {choices}.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _state_of(module: nn.Module) -> list[Any]:
    return [*module.parameters(), *module.buffers()]


def _check_movable(target: Target, chosen: Sequence[Target], wrappers: Sequence[Target]) -> None:
    for above in target.modules_above()[:-1]:
        if class_swap.in_force(above.value).offload:
            raise ControlError(
                f"`{target.path}` is part of `{above.path}`, which is offloaded already. Undo that first."
            )
    if not _state_of(target.value):
        return
    around = [*target.modules_above(), *(layer for wrapper in wrappers for layer in paths.through_wrappers(wrapper))]
    if parallel := next((outer for outer in around if is_a(outer.value, *_PARALLEL)), None):
        raise ControlError(
            f"Cannot move the weights of `{target.path}` out from under `{parallel.path}` "
            f"({type(parallel.value).__name__}), which needs them where they are. Use `%offload {target.path} "
            "--saved`, or `%recompute`."
        )
    moving = Selection.of(chosen)
    inside = set(map(id, moving.members))
    for path, module in paths_in(target.model.value, target.model.path):
        if id(module) not in inside:
            for step, weight in modules.members(module, "_parameters"):
                if id(weight) in moving.weights:
                    raise ControlError(
                        f"Cannot split tied weights: `{path}{step}` is also in {_named(chosen)}. Offload `{path}` "
                        "along with it, or use `--saved`."
                    )


def _optimizers_of(weights: dict[int, Any]) -> list[Optimizer]:
    """All of them, named or not: one that kept its state behind would fail at its next step."""
    everything = (value for value in gc.get_objects() if issubclass(type(value), Optimizer))
    return [value for value in everything if any(id(weight) in weights for weight in modules.parameters_of(value))]


def _check_optimizers(optimizers: Sequence[Optimizer], device: torch.device, moving: dict[int, Any]) -> None:
    for optimizer in optimizers:
        name, weights = type(optimizer).__name__, modules.parameters_of(optimizer)
        if isinstance(optimizer, torch.optim.LBFGS) and any(weight.device != device for weight in weights):
            raise ControlError(
                "LBFGS keeps all its parameters in one tensor, on one device. Use `--saved`, or `%recompute`."
            )
        groups = [group for group in optimizer.param_groups if any(id(weight) in moving for weight in group["params"])]
        if device.type == "cpu" and any(group.get("capturable") for group in groups):
            raise ControlError(
                f"A {name} with `capturable=True` cannot update weights on the CPU. Create it without, or use "
                "`--saved`."
            )


def _bytes_to_move(targets: Sequence[Target], optimizers: Sequence[Optimizer], device: torch.device) -> int:
    moving = {id(tensor): tensor for target in targets for tensor in _state_of(target.value) if tensor.device != device}
    own = sum(size_of(tensor) + (size_of(tensor.grad) if tensor.is_leaf else 0) for tensor in moving.values())
    return own + sum(state_bytes(optimizer, moving) for optimizer in optimizers)


def _check_room(device: torch.device, needed: int) -> None:
    if not needed:
        return
    if device.type == "cuda":
        room = (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    else:
        room = host_room()[1]
    if needed > room:
        raise ControlError(
            f"That needs {size(needed)} on {device}, which has {size(room)} free. Nothing was moved. Choose another "
            "device, or make room."
        )


def _move(module: nn.Module, device: torch.device, optimizers: Sequence[Optimizer]) -> None:
    origins = {id(weight): weight.device for weight in module.parameters()}
    nn.Module.to(module, device)  # It keeps each parameter's identity, and moves its gradient.
    for member in descendants([module]):
        for name, value in member.__dict__.items():
            if isinstance(value, torch.Tensor) and value.dim() and value.device in origins.values():
                member.__dict__[name] = value.to(device)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            # Most optimizers count steps on the CPU, wherever the weights are.
            counts_beside_weights = (
                group.get("fused") or group.get("capturable") or isinstance(optimizer, torch.optim.ASGD)
            )
            for weight in group["params"]:
                if id(weight) not in origins or weight not in optimizer.state:
                    continue
                state = optimizer.state[weight]
                for key, value in state.items():
                    is_counter = isinstance(value, torch.Tensor) and key in ("step", "mu_product")
                    if isinstance(value, torch.Tensor) and (counts_beside_weights or not is_counter):
                        state[key] = value.to(device)
