"""The usual jobs for a language model, as `%gpufit org/model` runs them in a simulation."""

import functools
import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gpumagic.dryrun.files import hollow_weights
from gpumagic.dryrun.job import NO_LIMIT
from gpumagic.dryrun.largest import Largest
from gpumagic.dryrun.world import world
from gpumagic.libraries.running import is_a

RANK = 16
_PRECISION, _STEP_DOWN = 1.03, 1.07


def run(name: str, task: str, bits: int, tokens: int) -> tuple[int, int]:
    """The peak with one row, whatever the GPU has, and the largest batch that fits."""
    gpu = world.gpus[0]
    room, gpu.room = gpu.room, NO_LIMIT
    model = _loaded(name, 16 if task == "full training" else bits)
    step, state = (_inference(model), {}) if task == "inference" else _training(model, task, bits)

    def peak_of(rows: int) -> int | None:
        gpu.reset_peaks()
        try:
            step(torch.ones(rows, tokens, dtype=torch.long, device="cuda"))
        except torch.OutOfMemoryError:
            return None
        finally:
            model.zero_grad()
        return gpu.peak

    def runs_from_the_start(rows: int) -> bool:
        """The optimizer's state then settles inside the first step's large blocks, and leaves less room."""
        state.clear()
        gpu.empty_cache()
        return all(peak_of(rows) for _ in range(1 if task == "inference" else 2))

    loading, peak = gpu.peak, peak_of(1) or 0
    gpu.empty_cache()
    gpu.room = room
    search = Largest(lambda rows: (found := peak if rows == 1 else peak_of(rows)) and found / room)
    largest = (search.find(1, _PRECISION) or 0) if max(loading, peak) <= room else 0
    while largest and not runs_from_the_start(largest):
        largest = int(largest / _STEP_DOWN)
    gpu.room = NO_LIMIT
    return max(loading, peak), largest


def _loaded(name: str, bits: int) -> Any:
    library = importlib.import_module("transformers")
    config = library.AutoConfig.from_pretrained(name)
    kinds = ("SEQ_TO_SEQ_CAUSAL_LM", "Seq2SeqLM"), ("MASKED_LM", "MaskedLM"), ("CAUSAL_LM", "CausalLM")
    loader = next(
        (suffix for table, suffix in kinds if type(config) in getattr(library, f"MODEL_FOR_{table}_MAPPING")), None
    )
    if loader is None:
        raise ValueError(f"a {config.model_type} is not a language model. Use `%%gpufit` on a cell that runs it")
    if getattr(config, "quantization_config", None):
        raise ValueError(
            "its checkpoint is quantised already. Name the original, or use `%%gpufit` on a cell that loads it"
        )
    half = torch.bfloat16 if world.models[0].capability >= (8, 0) else torch.float16
    options: dict[str, Any] = {"dtype" if hasattr(config, "dtype") else "torch_dtype": half, "device_map": {"": 0}}
    if bits < 16:
        four = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": half}
        options["quantization_config"] = library.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, **four)
    kind = getattr(library, f"AutoModelFor{loader}")
    return kind.from_pretrained(_with_hollow_weights(kind, config) if Path(name).is_dir() else name, **options)


def _with_hollow_weights(kind: Any, config: Any) -> Path:
    """A folder made from the config alone, so that the user's needs no weights."""
    config.save_pretrained(folder := Path(tempfile.mkdtemp()))
    with torch.device("meta"):
        model = kind.from_config(config).half()
    model.tie_weights()
    untied = dict(model.named_parameters()) | dict(model.named_buffers())
    hollow_weights.write_like(
        folder / "model.safetensors", {key: untied[key] for key in model.state_dict() if key in untied}
    )
    return folder


def _inference(model: Any) -> Callable[[torch.Tensor], object]:
    if model.can_generate():
        return lambda ids: model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, do_sample=False, num_beams=1
        )
    return lambda ids: torch.no_grad()(model)(ids)


def _training(model: Any, task: str, bits: int) -> tuple[Callable[[torch.Tensor], object], dict[Any, Any]]:
    """A step, and the optimizer's state."""
    if model.supports_gradient_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    if task == "LoRA":
        peft = importlib.import_module("peft")
        if bits < 16:
            model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
        model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear"))
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    is_light = task != "LoRA" and bits == 8
    if is_light:
        adam = importlib.import_module("bitsandbytes").optim.AdamW8bit
    else:
        adam = functools.partial(torch.optim.AdamW, fused=True)
    optimizer = adam(weights)
    for weight in weights:  # So that even the first step that is measured has the optimizer's state.
        weight.grad = torch.empty_like(weight)
    optimizer.step()
    optimizer.zero_grad()
    _stand_in_for_middle_layers(model)
    options = {"use_cache": False} if model.can_generate() else {}

    def step(ids: torch.Tensor) -> None:
        model(input_ids=ids, labels=ids, **options).loss.backward()
        optimizer.step()

    return step, optimizer.state


class _Checkpointed(torch.autograd.Function):
    """What a checkpointed layer leaves behind: its input until backward, and then the gradients of its weights."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(hidden, *weights)
        return torch.empty_like(hidden)

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.empty_like, context.saved_tensors))


def _stand_in_for_middle_layers(model: nn.Module) -> None:
    """Of equal layers that are checkpointed, the first or the last has the highest peak. Only those two run."""
    if world.may_skip:
        for layers in [part for part in model.modules() if isinstance(part, nn.ModuleList)]:
            shapes = {(type(module), *(weight.shape for weight in module.parameters())) for module in layers}
            is_checkpointed = all(
                is_a(module, "transformers", "GradientCheckpointingLayer") and module.gradient_checkpointing
                for module in layers
            )
            if len(shapes) == 1 and is_checkpointed:
                layers[0].register_forward_hook(functools.partial(_after_first_layer, layers))


def _after_first_layer(layers: nn.ModuleList, _: nn.Module, args: Any, output: Any) -> None:
    is_plain = bool(args) and torch.is_tensor(output) and (output.shape, output.dtype) == (args[0].shape, args[0].dtype)
    if is_plain:
        for layer in list(layers)[1:-1]:
            weights = [weight for weight in layer.parameters() if weight.requires_grad]
            vars(layer)["forward"] = functools.partial(_stand_in, weights)


def _stand_in(weights: list[nn.Parameter], hidden: torch.Tensor, *_: Any, **__: Any) -> Any:
    return _Checkpointed.apply(hidden, *weights)
