"""Quick walks over a model, and the wrappers that a path may leave out."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from gpumagic.internals import modules, other_threads
from gpumagic.record.gaps import UnavailableError

_INNER = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "AveragedModel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "PeftModel": "base_model",
    "PeftMixedModel": "base_model",
    "BaseTuner": "model",
    "BaseTunerLayer": "base_layer",
}
"""By the name of a base class, so that no library has to be imported."""


class ControlError(ValueError):
    """Raised before anything has changed."""


@contextmanager
def between_backward_passes() -> Iterator[None]:
    """For work on gradients, while another thread may be training."""
    try:
        with other_threads.held_back():
            yield
    except UnavailableError as error:
        raise ControlError(str(error)) from None


def inner_name(module: nn.Module) -> str | None:
    """The name of the module that a wrapper wraps."""
    name = next((_INNER[base.__name__] for base in type(module).__mro__ if base.__name__ in _INNER), None)
    return name if name and modules.children(module).get(name) is not None else None


def is_a(module: nn.Module, *class_names: str) -> bool:
    return any(base.__name__ in class_names for base in type(module).__mro__)


def descendants(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """With the roots, each once, in definition order."""
    found: dict[int, nn.Module] = {}
    pending = list(roots)[::-1]
    while pending:
        module = pending.pop()
        if module is not None and id(module) not in found:
            found[id(module)] = module
            if children := modules.children(module):
                pending += reversed(children.values())
    return list(found.values())


def weights_of(members: Iterable[nn.Module]) -> dict[int, Any]:
    """Their own parameters, by id."""
    return {
        id(weight): weight for module in members for weight in modules.parameters(module).values() if weight is not None
    }


def paths_in(root: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    paths = {id(root): path}
    for parent, step, module in modules.tree(root):
        yield paths.setdefault(id(module), paths.get(id(parent), "") + step), module


def count(weight: Any) -> int:
    """A lazy parameter has no size yet, and raises when asked."""
    return 0 if type(weight) is not nn.Parameter and is_lazy(weight) else int(weight.numel())


def size_of(tensor: Any) -> int:
    """This process's bytes: for a sharded tensor, the shard's."""
    local = getattr(tensor, "_local_tensor", tensor)
    return count(local) * local.element_size() if isinstance(local, torch.Tensor) and count(local) else 0


def can_train(weight: Any) -> bool:
    return bool(weight.dtype.is_floating_point or weight.dtype.is_complex)
