"""Give a module a different `forward`, reversibly.

The module's class is swapped for a subclass. A `forward` set on the instance would not do: a DataParallel replica
copies it, and would run the original's weights on the wrong GPU.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gpumagic.control.offload_recompute import (
    logits_in_pieces,
    offloading,
    optimizer_state,
    recomputing,
    rows_in_pieces,
)
from gpumagic.control.offload_recompute.offloading import Offload

_SETTINGS = "_gpumagic_remedies"
_ORIGINAL = "_gpumagic_original"


@dataclass(frozen=True)
class Remedies:
    offload: Offload | None = None
    saved_on: torch.device | None = None
    recompute: bool = False
    path: str = dataclasses.field(default="", compare=False)
    """What the user called the module, for errors."""
    rows: int | None = None
    """How many a recomputed module takes at a time."""
    layers: int | None = None
    """For a `Sequential`, how many are recomputed together."""
    logits: int | None = None
    """How many rows of its last layer's result a loss takes at a time."""
    state_waits: bool = False
    """Whether the state of any optimizer that steps its weights waits on the host."""


def in_force(module: nn.Module) -> Remedies:
    found: Remedies = module.__dict__.get(_SETTINGS, _NONE)
    return found


def change(module: nn.Module, **changes: Any) -> bool:
    """True if that made a difference."""
    before = in_force(module)
    after = dataclasses.replace(before, **changes)
    if after == _NONE:
        module.__dict__.pop(_SETTINGS, None)
    else:
        module.__dict__[_SETTINGS] = after
    module.__class__ = _swapped(type(module), after != _NONE)
    return after != before


def describe(module: nn.Module) -> list[str]:
    remedies = in_force(module)
    pieces = ((remedies.rows, "rows"), (remedies.layers, "layers"))
    how = "".join(f", {count:,} {what} at a time" for count, what in pieces if count)
    found = [f"recomputed{how}"] if remedies.recompute else []
    if remedies.logits:
        found.append(f"logits {remedies.logits:,} rows at a time")
    if remedies.state_waits:
        found.append("optimizer state on cpu")
    if remedies.saved_on:
        found.append(f"activations on {remedies.saved_on}")
    if (offload := remedies.offload) and offload.is_idle:
        found.append(f"weights wait on {offload.device}")
    elif offload:
        found.append(f"offloaded to {offload.device}{', output kept there' if offload.keep_output else ''}")
    return found


def _swapped(kind: Any, is_remedied: bool) -> Any:
    """A parametrization makes a subclass too, and on removal expects its own to be the outermost."""
    if kind.__module__ == "torch.nn.utils.parametrize" and kind.__name__.startswith("Parametrized"):
        base = _swapped(kind.__base__, is_remedied)
        return kind if base is kind.__base__ else type(kind)(kind.__name__, (base,), dict(vars(kind)))
    original = vars(kind).get(_ORIGINAL, kind)
    # Another library's subclass of ours. Without settings it is inert.
    if original is kind and hasattr(kind, _ORIGINAL):
        return kind
    return _remedied(original) if is_remedied else original


def _blank(original: Any) -> nn.Module:
    kind = _remedied(original)
    return kind.__new__(kind)


@functools.cache
def _remedied(original: Any) -> type[nn.Module]:
    @functools.wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        remedies, call = in_force(self), functools.partial(original.forward, self)
        name = f"`{remedies.path}` ({original.__name__})" if remedies.path else f"a {original.__name__}"
        offload = remedies.offload
        if remedies.state_waits:
            optimizer_state.follow(self)  # A copy of the module was never given to `%offload`.
        if remedies.logits:
            call = functools.partial(logits_in_pieces.putting_off, self, remedies.logits, call)
        if offload and offload.is_idle:
            call = functools.partial(offloading.visiting, self, offload, call)
        if remedies.layers and not (offload and offload.is_idle):
            call = functools.partial(recomputing.in_runs, name, self, remedies.layers)
        elif remedies.rows:
            call = functools.partial(rows_in_pieces.in_pieces, name, self, remedies.rows, call)
        elif remedies.recompute or (offload and offload.is_idle):  # Or backward would keep the weights' copies.
            call = functools.partial(recomputing.recomputed, name, self, call)
        if remedies.saved_on:
            call = functools.partial(offloading.saving_on, name, remedies.saved_on, call)
        if offload and not offload.is_idle:
            call = functools.partial(offloading.elsewhere, self, offload, call)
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
    if becomes := getattr(original, "cls_to_become", None):  # A lazy module changes its class at its first call.
        members["cls_to_become"] = _remedied(becomes)
    kind: type[nn.Module] = type(original)(original.__name__, (original,), members)
    # A program that allows `torch.load` its own classes must go on loading the model that it saved.
    torch.serialization.add_safe_globals([_blank, Remedies, Offload, (kind, f"{__name__}.{id(kind)}")])
    return kind


_NONE = Remedies()
Remedies.__module__ = _blank.__module__ = "gpumagic.control.remedies"  # The name that pickles use.
