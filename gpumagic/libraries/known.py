"""The list of libraries, and what the rest of gpumagic asks of them."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

from gpumagic.dryrun.job import Libraries
from gpumagic.fixes.library_object import LibraryObject
from gpumagic.internals.on_import import wrap_on_import
from gpumagic.libraries import (
    accelerate,
    bitsandbytes,
    diffusers,
    generate,
    generate_simulation,
    lightning,
    lightning_simulation,
    peft,
    torchmetrics,
    torchvision,
    trainer,
    trainer_simulation,
    transformers,
    triton,
    trl,
    uploads,
)
from gpumagic.libraries.running import Running, is_a
from gpumagic.record.trace import LibraryState

_LOOK_FOR_A_GPU = (
    "TrainingArguments",
    "Trainer",
    "Accelerator",
    "Fabric",
    "SentenceTransformer",
    "Pipeline",
    "DataLoaders",
)
_READERS: tuple[tuple[tuple[str, ...], Callable[[Running], Sequence[LibraryObject]]], ...] = (
    (("transformers",), generate.read),
    (("transformers",), trainer.read),
    (("trl",), trl.read),
    (lightning.PACKAGES, lightning.read),
    (("diffusers",), diffusers.read),
    (("peft",), peft.read),
    (("transformers",), transformers.read),
    (("torchmetrics",), torchmetrics.read),
)
"""Of two that answer a question, the earlier is heard."""


def read(frames: Sequence[FrameType], variables: Mapping[str, object]) -> LibraryState:
    """`frames` are outermost first."""
    readers = [reader for packages, reader in _READERS if any(name in sys.modules for name in packages)]
    if not readers:
        return LibraryState()
    running = Running(frames, variables)
    library_objects = tuple(library for reader in readers for library in reader(running))
    return LibraryState(
        next(filter(None, (getattr(library, "stage", None) for library in library_objects)), None), library_objects
    )


def for_simulations() -> Libraries:
    return Libraries(read, functools.partial(_prepare_simulation, uploads.live_wandb_config()))


def _prepare_simulation(wandb_config: dict[str, Any] | None) -> None:
    uploads.prepare_simulation(wandb_config)
    wrap_on_import("transformers.modeling_utils", "PreTrainedModel.set_use_kernels", _without_hub_kernels)
    trainers = (accelerate, lightning_simulation, trainer_simulation)
    for library in (*trainers, bitsandbytes, generate_simulation, torchvision, triton):
        library.prepare_simulation()


def _without_hub_kernels(set_use_kernels: Callable[..., None]) -> Callable[..., None]:
    """They are compiled code. A model that was loaded with them asks for them again at each `train()`."""
    return lambda model, *_, **__: setattr(model, "_use_kernels", False)


def reduce(value: object) -> tuple[Any, ...] | None:
    """How to send to a simulation what a library does not let be pickled."""
    return accelerate.reduce(value) or uploads.reduce(value)


def is_made_again(value: object) -> bool:
    """Whether a simulation that it cannot be sent to may repeat the statement that made it."""
    classes = (
        "Trainer",
        "TrainingArguments",
        "DataLoader",
        "Metric",
        "PeftModel",
        "PreTrainedModel",
        "DiffusionPipeline",
    )
    return is_a(value, "", *classes)


def chooses_device(value: object) -> bool:
    """Whether it looked for a GPU when it was made."""
    return is_a(value, "", *_LOOK_FOR_A_GPU) and not is_a(value, "sklearn", "Pipeline")
