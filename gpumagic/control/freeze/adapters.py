"""PEFT freezes a model's base on purpose, so `%unfreeze` leaves it alone unless it is told otherwise."""

from torch import nn

from gpumagic.control.module_tree import descendants, is_a, weights_of
from gpumagic.control.paths import Target
from gpumagic.internals import modules


def _parts_by_name(target: Target) -> dict[str, list[nn.Module]]:
    members = descendants([target.value]) if modules.is_module(target.value) else []
    found: dict[str, list[nn.Module]] = {}
    for layer in members:
        if hasattr(type(layer), "adapter_layer_names") or is_a(layer, "PeftModel"):
            for name in getattr(type(layer), "adapter_layer_names", ("prompt_encoder",)):
                if (part := modules.children(layer).get(name)) is not None:
                    found.setdefault(name, []).append(part)
    return found


def parts_in(target: Target) -> list[nn.Module]:
    return [part for parts in _parts_by_name(target).values() for part in parts]


def command_to_train(target: Target) -> str | None:
    """How to train the adapter or everything, in words. None where the target has no adapter."""
    if not (parts := _parts_by_name(target)):
        return None
    frozen = [
        name
        for name, layers in parts.items()
        if not all(one.requires_grad for one in weights_of(descendants(layers)).values())
    ]
    paths = " ".join(f"{target.path}.**.{name}" for name in frozen)
    adapter = f"To train the adapter, run `%unfreeze {paths}`." if frozen else "The adapter is trainable already."
    return f"PEFT froze the base model, and it stays frozen. {adapter} To train everything, add `--all`."
