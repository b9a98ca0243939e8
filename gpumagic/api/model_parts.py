"""From the arguments of `freeze`, `offload` and `recompute` to the parts of a model."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from gpumagic.control import paths
from gpumagic.control.find_models import Surroundings
from gpumagic.control.freeze.actions import CommandResult
from gpumagic.control.module_tree import ControlError
from gpumagic.control.paths import Target
from gpumagic.display.message import Message
from gpumagic.workspace import Workspace

Part = nn.Module | torch.Tensor | str


@dataclass(frozen=True, repr=False)
class ModelChange(Message):
    """What was done. It displays itself."""

    parameters: int = 0
    """How many numbers became frozen, or trainable."""
    gradient_bytes: int = 0
    """What dropping stale gradients freed."""


def surroundings_of(workspace: Workspace) -> Surroundings:
    return Surroundings({root.path: root.value for root in workspace.visible()[::-1]})


def find(parts: Iterable[Part], around: Surroundings, base: Target | None = None) -> list[Target]:
    """A string is a path: below `base` if there is one that has it, and otherwise from a variable."""
    found = []
    for part in parts:
        if isinstance(part, str):
            found += _below(base, part, around) if base else paths.resolve(part, around.namespace)
        elif isinstance(part, nn.Module | torch.Tensor):
            found += paths.follow(around.locate(part), [], "the tensor")
        else:
            raise TypeError(
                f"Expected a module, a parameter or a path, not {type(part).__name__}. Pass several one by one."
            )
    return found


def split(parts: Sequence[Part], around: Surroundings) -> tuple[Sequence[Part], Target | None]:
    """In `freeze(model, "a", "b")` the module is not itself a target: it is where the paths start."""
    if not parts:
        raise ControlError("Name at least one module, parameter or path, as in `model.encoder`.")
    is_base = isinstance(parts[0], nn.Module)
    has_paths = len(parts) > 1 and all(isinstance(part, str) for part in parts[1:])
    return parts[1:] if is_base and has_paths else parts, around.locate(parts[0]) if is_base else None


def _below(base: Target, path: str, around: Surroundings) -> list[Target]:
    relative = path if path.startswith("[") else f".{path}"
    try:
        return paths.follow(base, paths.parse(f"model{relative}")[1], base.path + relative)
    except ControlError:
        if path.partition(".")[0].partition("[")[0] not in around.namespace:
            raise
        return paths.resolve(path, around.namespace)


def as_change(outcome: CommandResult) -> ModelChange:
    return ModelChange(outcome.headline, outcome.details, outcome.warnings, outcome.parameters, outcome.gradient_bytes)


def warned(change: ModelChange, depth: int = 4) -> ModelChange:
    """A script does not display results, and must not miss a warning."""
    for warning in change.warnings:
        warnings.warn(warning, stacklevel=depth)
    return change
