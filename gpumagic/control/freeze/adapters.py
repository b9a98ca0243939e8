"""PEFT freezes a model's base on purpose, so `%unfreeze` leaves it alone unless it is told otherwise."""

from gpumagic.control.module_tree import descendants, is_a, weights_of
from gpumagic.control.paths import Target
from gpumagic.internals import modules


def command_to_train(target: Target) -> str | None:
    """How to train the adapter or everything, in words. None where the target has no adapter."""
    members = descendants([target.value]) if modules.is_module(target.value) else []
    tuned = [each for each in members if hasattr(type(each), "adapter_layer_names") or is_a(each, "PeftModel")]
    if not tuned:
        return None
    parts: dict[str, list[bool]] = {}
    for layer in tuned:
        for name in getattr(type(layer), "adapter_layer_names", ("prompt_encoder",)):
            if (part := modules.children(layer).get(name)) is not None:
                for weight in weights_of(descendants([part])).values():
                    parts.setdefault(name, []).append(weight.requires_grad)
    frozen = " ".join(f"{target.path}.**.{name}" for name, flags in parts.items() if not all(flags))
    adapter = f"To train the adapter, run `%unfreeze {frozen}`." if frozen else "The adapter is trainable already."
    return f"PEFT froze the base model, and it stays frozen. {adapter} To train everything, add `--all`."
