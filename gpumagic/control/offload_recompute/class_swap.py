"""Give a module a different `forward`, reversibly.

The module's class is swapped for a subclass. A `forward` set on the instance would not do: a DataParallel replica
copies it, and would run the original's weights on the wrong card.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gpumagic.control.offload_recompute import forwards
from gpumagic.control.offload_recompute.forwards import Offload

_SETTINGS = "_gpumagic_remedies"
_ORIGINAL = "_gpumagic_original"


@dataclass(frozen=True)
class Remedies:
    offload: Offload | None = None
    saved_on: torch.device | None = None
    recompute: bool = False


def in_force(module: nn.Module) -> Remedies:
    found: Remedies = module.__dict__.get(_SETTINGS, _NONE)
    return found


def change(module: nn.Module, **changes: Any) -> bool:
    """True if that made a difference."""
    before = in_force(module)
    after, original = dataclasses.replace(before, **changes), _original(type(module))
    if after == _NONE:
        module.__dict__.pop(_SETTINGS, None)
        module.__class__ = original
    else:
        module.__dict__[_SETTINGS] = after
        module.__class__ = _remedied(original)
    return after != before


def describe(module: nn.Module) -> list[str]:
    remedies = in_force(module)
    found = ["recomputed"] if remedies.recompute else []
    found += [f"activations on {remedies.saved_on}"] if remedies.saved_on else []
    if offload := remedies.offload:
        found.append(f"offloaded to {offload.device}{', output kept there' if offload.keep_output else ''}")
    return found


def _original(kind: Any) -> Any:
    return vars(kind).get(_ORIGINAL, kind)


def _blank(original: Any) -> nn.Module:
    kind = _remedied(original)
    return kind.__new__(kind)


@functools.cache
def _remedied(original: Any) -> type[nn.Module]:
    @functools.wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        remedies, call = in_force(self), functools.partial(original.forward, self)
        if remedies.recompute:
            call = functools.partial(forwards.recomputed, self, call)
        if remedies.saved_on:
            call = functools.partial(forwards.saving_on, remedies.saved_on, call)
        if offload := remedies.offload:
            call = functools.partial(forwards.elsewhere, self, offload, call)
        return call(*args, **kwargs)

    def apply(self: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """A later `model.cuda()` must not bring offloaded weights back."""
        original._apply(self, *args, **kwargs)
        offload, weight = in_force(self).offload, next(self.parameters(), None)
        if offload and weight is not None and weight.device not in (offload.device, torch.device("meta")):
            change(self, offload=dataclasses.replace(offload, home=weight.device))
            original._apply(self, lambda tensor: tensor.to(offload.device))
        return self

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (original,), self.__getstate__()

    members = {"forward": forward, "_apply": apply, "__reduce_ex__": reduce, _ORIGINAL: original}
    members |= {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original)(original.__name__, (original,), members)  # type: ignore[no-any-return]


_NONE = Remedies()
